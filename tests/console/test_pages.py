"""What holds for every view: its address, its looks, the keyboard, and where it loads from."""

import re

import pytest

from tests.support.console import MARKUP, Console
from tests.support.gateway import OPERATOR, Gateway, ask, line
from tests.support.processes import eventually

pytestmark = pytest.mark.slow


def brightness(page, style):
    colour = page.script(f"return getComputedStyle(document.body).{style}")
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


def origins(page):
    return set(page.script("return performance.getEntriesByType('resource').map((each) => new URL(each.name).origin)"))


def test_every_view_keeps_text_as_text_fits_a_phone_and_shows_the_operator_no_prompt(cell, gateway, page):
    cell.start_worker()
    cell.simulator.set(max_model_len=100)
    odd, prompt = gateway.tenant(MARKUP), f"s3cret {MARKUP}"
    job_id = odd.job(odd.submit(body=ask(prompt * 50)).json()["id"], wait=30)["id"]
    batch = odd.run_batch(line(MARKUP, ask(prompt)) + line("x" * 60, ask(prompt * 50)), metadata={"name": MARKUP})
    views = ["", "batches", f"batch?id={batch.id}", f"batch?id={batch.id}&rows=failed", "start", "jobs"]
    views += [f"job?id={job_id}", "failures", "tenant", "tenants", "servers", "nowhere", "batch?id=none"]

    for key, width, scheme in ((OPERATOR, 1280, "light"), (odd.key, 360, "dark")):
        page.open("", key).emulate(width, scheme)
        texts = []
        for view in views:
            texts.append(page.open(view)("main"))
            assert page.script("return document.documentElement.scrollWidth") <= width
            assert page.script("return document.images.length") == 0
        assert (brightness(page, "backgroundColor") > 0.8, brightness(page, "color") > 0.8) == (
            scheme == "light",
            scheme == "dark",
        )
        assert sum(MARKUP in text for text in texts) >= 5
        assert ("s3cret" in str(texts), cell.simulator.url in str(texts)) == (key != OPERATOR, key == OPERATOR)
        assert origins(page) == {gateway.url}
        page.sign_out()


def test_the_keyboard_keeps_its_place_through_refreshes_and_back_and_reload_work(gateway, page):
    me = gateway.tenant()
    me.start_batch(line("a", ask("a")), metadata={"name": "first"})
    page.open("batches", me.key).fill("Name or id", "fir")
    me.start_batch(line("a", ask("a")), metadata={"name": "second"})
    page.shows("#batches", "second.*first")

    page.browser.switch_to.active_element.send_keys("st\n")
    eventually(lambda: "second" not in page("#batches"))
    for _ in range(2):
        page.browser.switch_to.active_element.send_keys("\t")
    me.start_batch(line("a", ask("a")), metadata={"name": "first again"})
    page.shows("#batches", "first again")
    page.browser.switch_to.active_element.send_keys("\n")

    page.shows("h1", r"^first\n")
    page.browser.refresh()
    page.shows("h1", r"^first\n")
    page.browser.back()
    page.shows("#batches", "first again")
    assert page.find("label", "Name or id").get_attribute("value") == "first"


def test_the_api_page_is_short_and_sends_its_example_with_the_consoles_key(cell, gateway, page):
    page.open("", gateway.tenant().key).press("API")
    page.shows("#api", "/v1/chat/completions")
    assert page.script("return document.documentElement.scrollHeight") < 3000

    page.browser.find_element("css selector", "#operations-Live-chat button").click()
    page.press("Execute")

    page.shows(".live-responses-table", r"200.*\[simulated\] Name a river")
    assert origins(page) == {gateway.url}


def test_with_no_key_the_console_opens_and_another_site_can_do_nothing(browser, cell, tmp_path):
    gateway = Gateway(cell, tmp_path / "files")
    browser.get(f"{cell.simulator.url}/v1/models")
    sending = "fetch(arguments[0], {method: 'POST', mode: 'no-cors'}).then(() => arguments[1]('sent'), arguments[1])"

    assert browser.execute_async_script(sending, f"{gateway.url}/queue/pause") == "sent"

    assert not cell.report("status")["queues"][0]["is_paused"]
    page = Console(browser, gateway.url).open("servers")
    assert browser.execute_async_script(sending, f"{gateway.url}/queue/pause") == "sent"
    page.press("Resume", "#queues")
    page.find("button", "Pause")
