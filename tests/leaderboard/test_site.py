"""The leaderboards' site in a real browser."""

import shutil

import pytest
from selenium.webdriver.support.select import Select

from osrbench import leaderboard
from tests.helpers.browser import find_visible, start_browser
from tests.helpers.environment import REPOSITORY
from tests.helpers.outputs import DIGITS_PROTOCOL, make_runs

MARKUP_NAME = "<script>document.title='run'</script> *x*"
CPU_TABLE = "[data-budget=cpu]"
PHONE_WIDTH = 390


@pytest.fixture(scope="module")
def leaderboards(tmp_path_factory):
    """The committed leaderboards, with one more submission whose name and metadata hold markup."""
    directory = tmp_path_factory.mktemp("site")
    shutil.copytree(REPOSITORY / "leaderboards", directory / "leaderboards", ignore=shutil.ignore_patterns("site"))
    meta_path = directory / "meta.toml"
    meta_path.write_text('code = "javascript:alert(1)"\nnotes = "<img src=x>"\npaper = "https://example.org/p"')
    leaderboard.submit(
        make_runs(directory / "a", [0]), MARKUP_NAME, meta=meta_path, leaderboards=directory / "leaderboards"
    )
    leaderboard.build(directory / "leaderboards")
    return directory / "leaderboards"


@pytest.fixture(scope="module")
def browser():
    with start_browser() as driver:
        yield driver


@pytest.fixture
def open_page(browser, leaderboards):
    def load_page(name):
        browser.get((leaderboards / f"site/{name}.html").as_uri())
        return browser

    return load_page


def test_site_sorts_by_clicked_column(open_page):
    page = open_page(DIGITS_PROTOCOL)
    for is_descending in (True, False):
        next(button for button in find_visible(page, f"{CPU_TABLE} th button") if button.text == "AUROC").click()
        aurocs = [float(cell.text.split()[0]) for cell in find_visible(page, f"{CPU_TABLE} td:nth-child(7)")]
        assert aurocs == sorted(aurocs, reverse=is_descending)
        assert len(set(aurocs)) > 3


def test_site_shows_reproduction_command(open_page):
    page = open_page(DIGITS_PROTOCOL)
    find_visible(page, f"{CPU_TABLE} summary")[0].click()
    assert find_visible(page, f"{CPU_TABLE} code")[0].text.startswith("osrbench eval --method")


def test_site_plots_hops(open_page):
    assert len(find_visible(open_page("osr-cifar100-hops"), f"{CPU_TABLE} polyline")) == 5


def test_site_marks_proxy_budget(open_page):
    assert "frozen-feature proxy" in find_visible(open_page("osr-cifar100-hops"), f"{CPU_TABLE} h3")[0].text


def test_site_filters_by_budget_and_search(open_page):
    page = open_page("ncd-cifar10-5")
    Select(find_visible(page, "#budget")[0]).select_by_visible_text("cpu")
    find_visible(page, "#search")[0].send_keys("nscl")
    assert [cell.text for cell in find_visible(page, ".group td:nth-child(2)")] == ["NSCL"]


def test_front_page_leads_with_real_results(open_page):
    page = open_page("index")
    overview = " ".join(table.text for table in find_visible(page, ".overview"))
    assert overview.split()[4] == "osr-cub-hops"
    assert "digits" not in overview
    assert "frozen mobilenet" not in overview
    assert find_visible(page, "#osr polyline")


def test_front_page_links_to_every_page(open_page, leaderboards):
    links = {link.get_attribute("href") for link in find_visible(open_page("index"), "a")}
    assert links == {path.as_uri() for path in leaderboards.glob("site/*.html")}


@pytest.mark.parametrize("name", ["index", "submit", "osr-cub-hops"])
def test_page_fits_a_phone(open_page, name):
    page = open_page(name)
    metrics = {"width": PHONE_WIDTH, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    width = page.execute_script("return document.documentElement.scrollWidth")
    page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert width == PHONE_WIDTH


def test_site_shows_markup_as_text(open_page):
    page = open_page(DIGITS_PROTOCOL)
    Select(find_visible(page, "#budget")[0]).select_by_visible_text("external")
    assert [cell.text for cell in find_visible(page, ".group td:nth-child(2)")] == [MARKUP_NAME]
    find_visible(page, ".group summary")[0].click()
    assert [link.text for link in find_visible(page, ".group a")] == ["https://example.org/p"]
    assert page.title == f"{DIGITS_PROTOCOL}: osrbench leaderboards"
    assert (find_visible(page, "img"), page.get_log("browser")) == ([], [])


def test_overview_escapes_markup(leaderboards):
    assert r"\<script\>" in (leaderboards / "TABLES.md").read_text()
