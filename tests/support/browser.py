"""Headless Chromium, as the system has it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_NO_TRAFFIC_OF_ITS_OWN = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]


TOKEN = "an-admin-token-for-tests"


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", *_NO_TRAFFIC_OF_ITS_OWN])
        yield browser
        browser.close()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)
