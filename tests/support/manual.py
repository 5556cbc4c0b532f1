"""The manual's pages and the code in them."""

import re

from children import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCUMENTS = [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    found = FENCED.findall(page.read_text(encoding="utf-8"))
    return [code for kind, code in found if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def registered_packages(code):
    """What the code, in either language, loads that does not come with Julia or with PyBridge."""
    lists = re.findall(r"\busing ([A-Z]\w+(?:, [A-Z]\w+)*)", code)
    names = {name for names in lists for name in names.split(", ")}
    return sorted(names - {"PyBridge", "Pkg", "Random", "Serialization"})
