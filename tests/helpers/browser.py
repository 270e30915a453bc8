"""A headless Chromium."""

import os
import shutil

from selenium import webdriver

from tests.helpers.environment import skip_outside_ci

BROWSER_FLAGS = (
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
)


def start_browser():
    chromium_path, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium_path or not driver_path:
        skip_outside_ci("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium_path
    for flag in BROWSER_FLAGS:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it.
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


def find_visible(browser, selector):
    return [element for element in browser.find_elements("css selector", selector) if element.is_displayed()]
