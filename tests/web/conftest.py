import pytest
from playwright.sync_api import expect

from tests.support.browser import TOKEN, chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visitor(browser, farm):
    """A page that has not signed in. The test fails if a script throws or anything goes to another host."""
    with browser.new_context(base_url=farm.url) as context:
        context.set_default_timeout(60_000)
        page, errors, addresses = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: addresses.append(request.url))
        yield page
        assert errors == []
        assert [url for url in addresses if TOKEN in url or not url.startswith((farm.url, "data:"))] == []


@pytest.fixture
def page(visitor):
    visitor.add_init_script(f"sessionStorage.setItem('vlmfarm-token', '{TOKEN}')")
    return visitor
