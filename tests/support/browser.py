"""A real Chromium."""

import os

from tests.support.programs import program


def open_browser(folder):
    # `make test` does not install it.
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += f" --disable-component-update --disable-sync --window-size=1400,700 --user-data-dir={folder / 'browser'}"
    for flag in flags.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    # Only loopback resolves, whatever the browser or a page would like to reach.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
