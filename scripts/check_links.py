"""Fail if a page of the built site links to a file or an anchor of the site that is not there."""

import sys
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


@cache
def read(page: Path) -> tuple[set[str], set[str]]:
    """A page's anchors, and its links."""
    tags = BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser").find_all(True)
    links = {str(tag[key]) for tag in tags for key in ("href", "src") if tag.has_attr(key)}
    return {str(tag["id"]) for tag in tags if tag.has_attr("id")}, links


def is_broken(page: Path, link: str) -> bool:
    parts = urlsplit(link)
    if parts.scheme or parts.netloc:
        return False
    target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
    if not target.exists() or target.suffix == ".ipynb":  # a link to a notebook should have become one to its page
        return True
    return bool(parts.fragment) and target.suffix == ".html" and unquote(parts.fragment) not in read(target)[0]


if __name__ == "__main__":
    pages = sorted(Path(sys.argv[1]).resolve().rglob("*.html"))
    broken = [f"{page.name}: {link}" for page in pages for link in read(page)[1] if is_broken(page, link)]
    print(f"{len(pages)} pages, {len(broken)} broken links", *broken, sep="\n")
    sys.exit(bool(broken) or not pages)
