import re

import pytest

from tests.support.gateway import OPERATOR, ask, rows
from tests.support.processes import eventually

MARKUP = "<img src=x onerror=document.title='run'>"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __call__(self, selector="body"):
        """By a script, since the page may draw an element anew between its finding and its reading."""
        return self.browser.execute_script("return document.querySelector(arguments[0]).innerText", selector)

    def sign_in(self, key):
        field = self.browser.find_element("id", "key")
        eventually(field.is_displayed)
        field.send_keys(f"{key}\n")

    def shows(self, selector, pattern):
        eventually(lambda: re.search(pattern, self(selector), re.DOTALL), every=0.1)

    def emulate(self, width, scheme):
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": width < 700}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def brightness(self, property_):
        colour = self.browser.find_element("tag name", "body").value_of_css_property(property_)
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


@pytest.mark.slow
def test_the_page_shows_the_operator_all_and_a_tenant_its_own_as_text_on_any_screen(browser, cell, gateways):
    limits = {"admission__max_requests": 2, "admission__headroom": 0, "admission__find_limit": False, "retry__waits": 0}
    gateway = gateways(gateway__operator_key=OPERATOR, **limits)
    cell.start_worker(**limits)
    cell.simulator.set(poison="poison", first_token_seconds=0.1)
    odd, plain, page = gateway.tenant(MARKUP), gateway.tenant("plain", token_budget=10**6), Page(browser)
    dead = odd.job(odd.submit(body=ask("poison s3cret")).json()["id"], wait=30)["id"]
    batches = [each.start_batch(rows(3000), metadata={"name": each.name}) for each in (odd, plain)]
    browser.get(gateway.url)

    page.sign_in("wrong")
    page.shows("#trouble", "wrong or revoked")
    page.sign_in(OPERATOR)
    page.shows("#batches", rf"{batches[1].id}.*running.*\d of 3,000.*about \d+ (s|min)")
    page.shows("#lines", rf"batch\s+{re.escape(MARKUP)}\s+2,\d\d\d")
    page.shows("#servers", rf"{cell.simulator.url}.*simulator.*of 2.*closed")
    page.shows("#letters", f"{dead}.*InternalError")
    page.shows("#pace-top", r"and [1-9][\d,]* at the peak")
    browser.execute_script("document.querySelector('#lines button').click()")
    page.shows("#why", "servers are full.*shares the lane")
    assert page().count(MARKUP) >= 4
    assert (browser.title, browser.find_elements("tag name", "img"), "s3cret" in page()) == ("Forebay", [], False)

    for width, scheme in ((1280, "light"), (360, "dark")):
        page.emulate(width, scheme)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        contrast = page.brightness("background-color") - page.brightness("color")
        assert contrast > 0.7 if scheme == "light" else contrast < -0.7

    browser.find_element("id", "sign-out").click()
    page.sign_in(plain.key)
    page.shows("#figures", "Tokens this month, of 1,000,000")
    browser.find_element("id", "job").send_keys(f"{batches[0].id}-2999\n")
    page.shows("#why", "No such job")
    assert batches[1].id in page("#batches")
    shown = page("#overview").replace(page("#why"), "")
    assert [text for text in (MARKUP, batches[0].id, dead, cell.simulator.url) if text in shown] == []
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert {name.startswith(gateway.url) for name in loaded} == {True}

    browser.get(f"{gateway.url}/docs")
    page.shows("#api", "POST.{1,3}/v1/batches")
    browser.execute_script("document.querySelector('#operations-Batches-create_batch button').click()")
    page.shows("#operations-Batches-create_batch", "completion_window")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert {name.startswith(gateway.url) for name in loaded} == {True}
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []
    for each, batch in zip((odd, plain), batches, strict=True):
        each.ended(each.sdk.batches.cancel(batch.id))
