"""Headless Chromium, driven as a person would drive it."""

import os
import shutil
from contextlib import contextmanager

from harness.broker import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


class Browser:
    def __init__(self, driver):
        self.driver = driver
        self.presses = 0

    def open(self, url):
        self.driver.get("about:blank")
        self.driver.get(url)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(n => n.textContent)"
        return self.run(script, selector)

    def count(self, selector):
        return len(self.texts(selector))

    def wait_for(self, selector, text="", count=None):
        def is_there():
            found = sum(text in each for each in self.texts(selector))
            return found > 0 if count is None else found == count

        wait_until(is_there, 60, lambda: f"for {selector} {text!r} in {self.texts('body')}")

    def press(self, *keys):
        """Each character is one press."""
        from selenium.webdriver import ActionChains

        self.presses += sum(map(len, keys))
        ActionChains(self.driver, 0).send_keys(*keys).perform()

    def click(self, selector, text="", *, index=0, holding=None):
        """A real click at the element's place, which holds even if the page redraws it."""
        from selenium.webdriver import ActionChains

        self.wait_for(selector, text)
        x, y = self.run(
            """const [selector, text, index] = arguments;
            const all = [...document.querySelectorAll(selector)];
            const node = all.filter((each) => each.textContent.includes(text))[index];
            node.scrollIntoView({block: "nearest"});
            const box = node.getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];""",
            selector,
            text,
            index,
        )
        actions = ActionChains(self.driver, 0)
        if holding:
            actions.key_down(holding)
        actions.w3c_actions.pointer_action.move_to_location(x, y)
        actions.w3c_actions.key_action.pause()
        actions.click()
        if holding:
            actions.key_up(holding)
        actions.perform()

    def errors(self):
        return [entry for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"]


@contextmanager
def open_browser(width=1366, height=768):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        yield Browser(driver)
