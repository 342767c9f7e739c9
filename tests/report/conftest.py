import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser_name():
    return "chromium"


@pytest.fixture(scope="module")
def browser(browser_name):
    path = shutil.which(f"{browser_name}-esr") or shutil.which(browser_name)
    if path is None and not os.environ.get("CI"):
        pytest.skip(f"needs {browser_name} on the PATH")
    with sync_playwright() as playwright:
        channel = "moz-firefox" if browser_name == "firefox" else None  # the ordinary Firefox, not Playwright's own
        launched = getattr(playwright, browser_name).launch(executable_path=path, channel=channel)
        yield launched
        launched.close()


@pytest.fixture
def opened(browser):
    """Opens a run's report on a small laptop's screen. It may raise no error and ask for nothing but itself."""
    context, trouble = browser.new_context(viewport={"width": 1366, "height": 768}), []
    page = context.new_page()
    page.set_default_timeout(10_000)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda each: each.is_navigation_request() or each.url[:5] == "data:" or trouble.append(each.url))

    def open_report(run, address=""):
        page.goto("about:blank")
        page.goto((run / "report.html").as_uri() + address)
        return page

    yield open_report
    context.close()
    assert trouble == []
