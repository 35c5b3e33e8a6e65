"""The console in a real browser, used by the words that a person sees."""

import re

from tests.support.processes import eventually

MARKUP = "<img src=x onerror=document.title='run'>"

_FIND = """
const [selector, text, within] = arguments;
const place = document.querySelector("dialog[open]") ?? document.querySelector(within);
const nameOf = (each) => each.getAttribute("aria-label") ?? (each.matches("label") ? each.firstChild : each).innerText;
const found = [...place?.querySelectorAll(selector) ?? []].find((each) => new RegExp(text).test(nameOf(each).trim()));
found?.scrollIntoView({block: "center"});
return found?.control ?? found;
"""


class Console:
    def __init__(self, browser, url):
        self.browser, self.url = browser, url

    def __call__(self, selector="body"):
        return self.script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def script(self, *arguments):
        return self.browser.execute_script(*arguments)

    def open(self, address="", key=None):
        self.browser.get(f"{self.url}/#/{address}")
        if key:
            self.sign_in(key)
        eventually(lambda: self("main[aria-busy=false]"))
        return self

    def sign_in(self, key):
        self.fill("Your key", f"{key}\n")

    def sign_out(self):
        self.press("Sign out")
        self.shows("main", "Your key")

    def shows(self, selector, pattern, timeout=30):
        try:
            return eventually(lambda: re.search(pattern, self(selector), re.DOTALL), timeout, every=0.05)
        except AssertionError:
            raise AssertionError(f"{selector} does not show {pattern!r}. The page:\n{self()}") from None

    def find(self, selector, pattern, within="body"):
        """An open dialog is looked in first, as it is all that a person can reach."""
        try:
            return eventually(lambda: self.script(_FIND, selector, f"^(?:{pattern})$", within), 15, every=0.05)
        except AssertionError:
            raise AssertionError(f"There is no {selector} {pattern!r}. The page:\n{self()}") from None

    def press(self, pattern, within="body"):
        self.find("a, button:not([aria-disabled]), summary, input[type=checkbox]", pattern, within).click()

    def confirm(self, pattern):
        self.find("dialog button", pattern).click()
        try:
            eventually(lambda: not self("dialog:not(.key)"))
        except AssertionError:
            raise AssertionError(self("dialog")) from None

    def fill(self, label, text):
        control = self.find("label", label)
        if control.tag_name == "select":
            next(each for each in control.find_elements("tag name", "option") if each.text.startswith(text)).click()
        else:
            control.clear()
            control.send_keys(text)

    def choose_file(self, path):
        self.open("start").browser.find_element("css selector", "input[type=file]").send_keys(str(path))

    def download(self, folder, kind, rows=None):
        folder.mkdir(exist_ok=True)
        self.browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        earlier = set(folder.iterdir())
        self.press("Download")
        self.fill("Format", kind)
        if rows:
            self.fill("Rows", rows)
        self.confirm("Download")
        endings = (".csv", ".xlsx", ".jsonl", ".parquet")
        return eventually(lambda: next((x for x in set(folder.iterdir()) - earlier if x.suffix in endings), None))

    def emulate(self, width, scheme, height=900):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 700}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def errors(self):
        """What its scripts have raised, and what its policy has refused."""
        return [entry["message"] for entry in self.browser.get_log("browser") if entry["source"] != "network"]
