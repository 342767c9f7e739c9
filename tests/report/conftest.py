import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if path is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def opened(browser):
    """Opens a run's report. It may raise no error and ask for nothing but itself."""
    page, trouble = browser.new_page(viewport={"width": 1440, "height": 900}, offline=True), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    def open_report(run):
        page.goto((run / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []
