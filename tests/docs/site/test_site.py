"""The site that `make site` has built shows what GitHub shows of each page, and has the whole API."""

import importlib
import re
from collections import Counter
from urllib.parse import urlsplit

import pytest
import tokpack
import tomllib
from bs4 import BeautifulSoup
from manual import PAGES, ROOT, blocks_of
from markdown_it import MarkdownIt
from public_api import ADAPTERS

CONFIGURATION = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]
SITE = ROOT / CONFIGURATION["site_dir"]
API_PAGES = sorted(SITE.glob("api/*/index.html"))
STRUCTURE = ["h1", "h2", "h3", "h4", "ul", "ol", "li", "table", "tr", "pre", "blockquote", "img", "em", "strong"]


def parsed(file):
    return BeautifulSoup(file.read_text(), "html.parser")


def on_the_site(page):
    folder = SITE if page.name == "README.md" else SITE / page.relative_to(ROOT).with_suffix("")
    return parsed(folder / "index.html").article


def words(html):
    for addition in html.select(".headerlink, .filename"):
        addition.decompose()
    return html.get_text().split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_the_text_and_structure_that_commonmark_gives_it(page):
    expected = BeautifulSoup(MarkdownIt().enable("table").render(page.read_text()), "html.parser")
    shown = on_the_site(page)
    assert words(shown) == words(expected)
    assert Counter(tag.name for tag in shown(STRUCTURE)) == Counter(tag.name for tag in expected(STRUCTURE))


def test_a_block_that_is_a_file_shows_its_name():
    named = {page: [block.file for block in blocks_of(page) if block.file] for page in PAGES}
    assert any(named.values())
    assert {page: [name.text for name in on_the_site(page).select(".filename")] for page in PAGES} == named


def test_a_linked_example_has_a_page_that_shows_it_whole():
    shown = parsed(SITE / "source/examples/train_trainer.py/index.html").article.pre.get_text()
    assert shown == (ROOT / "examples/train_trainer.py").read_text()


def pages_in(navigation):
    if isinstance(navigation, str):
        return [navigation]
    entries = navigation.values() if isinstance(navigation, dict) else navigation
    return [page for entry in entries for page in pages_in(entry)]


def test_the_navigation_has_every_page_and_no_other():
    gathered = ROOT / CONFIGURATION["docs_dir"]
    pages = [str(page.relative_to(gathered)) for page in gathered.rglob("*.md")]
    assert sorted(pages_in(CONFIGURATION["nav"])) == sorted(page for page in pages if not page.startswith("source/"))


def test_every_public_name_is_on_an_api_page():
    names = {f"{module}.{name}" for module, name in ADAPTERS.items()}
    for module in ("tokpack", "tokpack.hf", "tokpack.adapters", "tokpack.reference"):
        names |= {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    names |= {f"tokpack.results.{name}" for name in vars(tokpack.results) if re.match("(?!Any|Typed)[A-Z]", name)}
    shown = {heading["id"] for page in API_PAGES for heading in parsed(page).select(".doc-heading[id]")}
    assert names - shown == {"tokpack.__version__", "tokpack.hf", "tokpack.reference"}


def test_an_api_page_has_the_examples_and_options_that_help_shows():
    article = parsed(SITE / "api/tokenizing/index.html").article
    assert ">>> store = tokpack.tokenize(" in article.select_one(".language-pycon").get_text()
    options = [row.td.get_text() for row in article.select("tbody tr")]
    assert options == list(tokpack.options.TokenizeOptions.__annotations__)


def test_the_search_finds_guides_and_docstrings():
    index = (SITE / "search.json").read_text()
    assert "docs/loader/" in index and "api/stores/#tokpack.TokenStore.split" in index


def test_a_page_loads_nothing_from_another_host():
    loaded = [tag.get("src") or tag["href"] for tag in parsed(SITE / "index.html").select("[src], link[href]")]
    assert loaded and [address for address in loaded if urlsplit(address).netloc] == []
