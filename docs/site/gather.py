"""Gathers the site's pages in the folder that `zensical.toml` names.

The manual is written to be read on GitHub, where a link may lead to any file of the repository. So the pages keep
their places, and each other file or folder that they link to gets a page of its own.
"""

import os
import re
import shutil
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
IMAGES = {".svg", ".png"}
LANGUAGES = {".py": "python", ".rs": "rust", ".jsonl": "json", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}
NOT_SEARCHED = "---\nsearch:\n  exclude: true\nhide: [navigation, toc]\n---\n"

FENCED_BLOCK = re.compile(r"(^```.*?^```$)", re.MULTILINE | re.DOTALL)
FILE_FENCE = re.compile(r"\A```(\w+) file=(\S+)")
COMMENT = re.compile(r"^<!--.*?-->\n", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)
CODE_SPAN = re.compile(r"`[^`]*`")
FIRST_CELL = re.compile(r"^\|[^|]*", re.MULTILINE)
NAME_IN_CODE = re.compile(r"`([\w.]+)`")


def place_of(file: Path) -> Path:
    """Returns where a file or folder of the repository lies among the site's pages."""
    path = file.relative_to(ROOT)
    if path == Path("README.md"):
        return Path("index.md")
    if file in PAGES or file.suffix in IMAGES:
        return path
    # Zensical leaves out whatever has a name that starts with a dot.
    parts = [part.lstrip(".") for part in path.parts]
    return Path("source", *parts, "index.md") if file.is_dir() else Path("source", *parts[:-1], f"{parts[-1]}.md")


class Site:
    """The folder of the site's pages."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.added: set[Path] = set()

    def add(self, file: Path) -> None:
        """Adds a file or folder of the repository, and all that it links to."""
        if file in self.added:
            return
        self.added.add(file)
        target = self.folder / place_of(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        if file in PAGES:
            target.write_text(self.page(file))
        elif file.is_dir():
            target.write_text(self.listing(file))
        elif file.suffix in IMAGES:
            shutil.copy(file, target)
        else:
            target.write_text(source_page(file))

    def link(self, origin: Path, target: Path) -> str:
        """Adds `target` to the site, and returns its address as seen from `origin`."""
        if not target.exists():
            raise SystemExit(f"{origin.relative_to(ROOT)} links to {target}, which does not exist")
        self.add(target)
        return os.path.relpath(place_of(target), place_of(origin).parent)

    def page(self, page: Path) -> str:
        """Returns a page of the manual, with the site's links and without what only the tests read."""

        def prose(text: str) -> str:
            text = TABLE_ROW.sub(lambda row: with_plain_bars(row[0]), COMMENT.sub("", text))
            return RELATIVE_LINK.sub(lambda link: self.link(page, (page.parent / link[0]).resolve()), text)

        def block(text: str) -> str:
            return FILE_FENCE.sub(r'```\1 title="\2"', text)

        parts = FENCED_BLOCK.split(page.read_text())
        text = "".join(block(part) if part.startswith("```") else prose(part) for part in parts)
        return with_links_to_the_api(text) if page.name == "api.md" else text

    def listing(self, folder: Path) -> str:
        """Returns a page that lists a folder's files."""
        files = sorted(file for file in folder.iterdir() if file.is_file())
        items = [f"- [`{file.name}`]({self.link(folder, file)})\n" for file in files]
        return f"{NOT_SEARCHED}# `{folder.relative_to(ROOT)}/`\n\n{''.join(items)}"


def source_page(file: Path) -> str:
    """Returns a page that shows a file. Its fence is longer than any that the file may hold."""
    language = LANGUAGES.get(file.suffix, "text")
    return f"{NOT_SEARCHED}# `{file.relative_to(ROOT)}`\n\n``````{language}\n{file.read_text().rstrip()}\n``````\n"


def with_plain_bars(row: str) -> str:
    """In a table's code, GitHub needs a backslash before each bar, and the site would show it."""
    return CODE_SPAN.sub(lambda code: code[0].replace(r"\|", "|"), row)


def with_links_to_the_api(text: str) -> str:
    """Links each name in the first column of a table to its docstring."""
    return FIRST_CELL.sub(lambda cell: NAME_IN_CODE.sub(r"[`\1`][tokpack.\1]", cell[0]), text)


def main() -> None:
    folder = ROOT / tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["docs_dir"]
    if folder.exists():
        shutil.rmtree(folder)
    shutil.copytree(HERE / "api", folder / "api")
    shutil.copy(HERE / "style.css", folder)
    site = Site(folder)
    for page in PAGES:
        site.add(page)


if __name__ == "__main__":
    main()
