import json
import os
import shutil

import pytest
from made_up import HOSTILE, MadeUp

import alignment_lab as lab

pytestmark = pytest.mark.slow

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)


@pytest.fixture
def browser(tmp_path):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not both on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), "disable-sync", f"user-data-dir={tmp_path / 'profile'}"] + [
        "no-sandbox"
    ] * as_root:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_stands_alone_and_shows_html_as_text(browser, tmp_path):
    made = MadeUp(tmp_path / "run", text=HOSTILE, model=f"<b>{HOSTILE}</b>").base().trained("<i>mine", [1, 4])
    alone = shutil.copy(lab.write_report(made.path).report, tmp_path / "alone.html")
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(alone.as_uri())
    for summary in browser.find_elements("tag name", "summary"):
        summary.click()

    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = [
        each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in asked if not url.startswith("data:")] == [alone.as_uri()]
    assert browser.execute_script("return [...document.images].map(i => i.naturalWidth > 0)") == [True] * 4
    assert browser.find_elements("css selector", "script, b, i") == []
    assert f"<b>{HOSTILE}</b>" in browser.find_element("tag name", "body").text
    assert browser.find_element("class name", "question").text.startswith(HOSTILE)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
