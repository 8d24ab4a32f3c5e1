import pytest
from playwright.sync_api import sync_playwright

from tests.programs import program


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    """Opens a report. The test then fails if the page asked for anything else, or logged anything."""
    page, requests, messages = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", messages.append)

    def opened(results):
        page.goto((results.out / "report.html").as_uri())
        return page

    yield opened
    assert ([url for url in requests if not url.startswith("data:")], messages) == ([page.url], [])
    page.close()
