"""The page at `/`, in headless Chromium, by keyboard and at a phone's width."""

import json
import os
import shutil
import subprocess

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import ipu_t5
from tests.serving.conftest import serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium"),
]

MARKUP = "<img src=x onerror=alert(1)> it's $(false)"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, served):
        self.driver.get(served.url)
        self.wait(lambda: self.all("textarea") or self.text("#error"))

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def text(self, selector):
        return "".join(each.get_attribute("textContent") for each in self.all(selector))

    def wait(self, condition):
        WebDriverWait(self.driver, 60, 0.05).until(lambda _: condition())

    def type(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def run(self):
        ActionChains(self.driver).key_down(Keys.CONTROL).send_keys(Keys.ENTER).key_up(Keys.CONTROL).perform()
        self.wait(lambda: "Done" in self.text("#status") or self.text("#error"))

    def curl(self, **environment):
        printed = subprocess.check_output(self.text("#curl"), shell=True, env={**os.environ, **environment})
        return json.loads(printed)

    def fits_the_screen(self):
        return self.driver.execute_script("return document.documentElement.scrollWidth") == 360


@pytest.fixture(scope="module")
def page():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    for flag in (flags + " --disable-component-update" + " --no-sandbox" * (os.geteuid() == 0)).split():
        options.add_argument(flag)
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": 360, "height": 720}})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Page(driver)


def test_it_streams_an_output_and_its_curl_command_gives_the_same(page, served):
    page.open(served)
    page.type(text := f"red green {MARKUP}")
    page.run()
    assert page.text("#output") == served.model.predict(text) == page.curl()["choices"][0]["text"]
    assert page.fits_the_screen() and not page.all("img") and not page.driver.get_log("browser")


def test_an_output_that_is_markup_stays_text(page, served, monkeypatch):
    monkeypatch.setattr(type(served.model.runner.vocabulary), "decode", lambda _, ids: MARKUP[: 30 * len(ids)])
    page.open(served)
    page.type(MARKUP)
    page.run()
    assert page.text("#output") == page.text("#changes") == MARKUP and not page.all("img")


def test_a_classifier_behind_a_key_has_a_box_for_each_field_and_bars(page, classifier):
    with serving(ipu_t5.load(classifier, device="cpu"), api_key="s3cret") as served:
        page.open(served)
        assert "needs its API key" in page.text("#error")
        page.type("s3cret", Keys.ENTER)
        page.wait(lambda: page.all("textarea"))
        assert [label.text for label in page.all("#fields label")] == ["query", "document"]
        page.type("cat sings", Keys.TAB, "red", Keys.TAB, Keys.ENTER)
        page.wait(lambda: page.all("progress"))
        expected = served.model.classify({"query": "cat sings", "document": "red"})
        bars = {bar.accessible_name: float(bar.get_attribute("value")) for bar in page.all("progress")}
        assert bars == pytest.approx(expected) and "<b>dog</b>" in page.text("#bars") and not page.all("b")
        assert "s3cret" not in page.text("#curl") and page.fits_the_screen()
        assert page.curl(IPU_T5_API_KEY="s3cret")["data"][0]["label"] == page.text("#output")


def test_a_rewrites_changes_are_marked(page, rewriter):
    with serving(ipu_t5.load(rewriter, device="cpu")) as served:
        page.open(served)
        page.type(text := "red cat sings here", Keys.TAB, Keys.DOWN)
        page.run()
        assert page.text("#output") == (expected := served.model.predict(text, attribute="green")) != text
        script = "return [...changes.childNodes].filter(x => x.localName != arguments[0]).map(x => x.textContent)"
        before, after = ("".join(page.driver.execute_script(script, tag)).split() for tag in ("ins", "del"))
        assert (before, after) == (text.split(), expected.split())


def test_it_shows_errors(page, copier):
    with serving(ipu_t5.load(copier, device="cpu"), max_tokens=3) as served:
        page.open(served)
        page.type("red green blue cat")
        page.run()
        assert "the limit is 3" in page.text("#error")
    page.run()
    assert "can't be reached" in page.text("#error")
