"""The manual's examples run, each in a process of its own, and what it points at exists."""

import functools
import re
import runpy
import shlex
import sys
import types

import pytest
from children import (
    ROOT,
    UNOPTIMISED,
    need_julia_package,
    need_saved_tensors,
    run,
    run_julia,
    run_warm,
)
from manual import DOCUMENTS, FENCED, PAGES, blocks, prose, registered_packages

import pybridge

API, REFERENCE = ROOT / "docs/api.md", ROOT / "docs/reference.md"
EXAMPLES = [
    pytest.param(language, code, id=f"{page.stem}-{language}-{number}")
    for page in DOCUMENTS
    if not page.stem.startswith("tutorial")  # test_tutorials.py runs each of those as a whole
    for language in ("python", "julia")
    for number, code in enumerate(blocks(page, language), start=1)
]
each_page = pytest.mark.parametrize("page", DOCUMENTS, ids=lambda page: page.stem)


def sources():
    folders = ("pybridge", "julia", "examples", "benchmarks", "tools")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    files = [file for file in files if file.suffix in (".py", ".jl", ".toml", ".md")]
    return {file: file.read_text(encoding="utf-8") for file in (*files, ROOT / "Makefile")}


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, tmp_path):
    assert "assert " in code, "an example checks its own result"
    packages = registered_packages(code)
    for name in packages:
        need_julia_package(name)
    if language == "python":
        if "graph_bytes" in code:
            need_saved_tensors()
        run_warm(f"import os\nos.chdir({str(tmp_path)!r})\n{code}")
    else:
        run_julia(
            UNOPTIMISED, "-e", code, host="pythoncall" if packages else "direct", cwd=tmp_path
        )


@pytest.mark.no_julia
@each_page
def test_no_block_escapes_the_tests(page):
    text = page.read_text(encoding="utf-8")
    assert {kind for kind, _ in FENCED.findall(text)} <= {"python", "julia", "sh"}
    assert "```" not in prose(page)


def anchors(file):
    headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", text.lower().replace(" ", "-")) for text in headings]


def leads_somewhere(file, anchor):
    return anchor in anchors(file) if anchor and file.is_file() else file.exists()


@pytest.mark.no_julia
@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    assert not [
        (target, anchor)
        for target, anchor in links
        if not leads_somewhere(page.parent / (target or page.name), anchor)
    ]


@pytest.mark.no_julia
def test_the_source_points_only_at_pages_that_exist():
    assert not [
        (file.name, target, anchor)
        for file, text in sources().items()
        for target, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", text)
        if not leads_somewhere(ROOT / target, anchor)
    ]


@pytest.mark.no_julia
def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", prose(PAGES[0]), re.MULTILINE)
    assert sorted(ROOT / target for target in listed) == PAGES[1:]


@pytest.mark.no_julia
def test_the_commands_and_files_that_the_manual_names_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in DOCUMENTS)
    lines = [
        line for page in DOCUMENTS for code in blocks(page, "sh") for line in code.splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in lines]
    commands += [span.split() for span in re.findall(r"`((?:make|pybridge|python) .*?)`", text)]
    usage = run([sys.executable, "-m", "pybridge", "--help"]).stdout
    offered = {
        "pybridge": re.search(r"{(.*?)}", usage)[1].split(","),
        "make": re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE),
    }
    assert not [words for words in commands if words[1] not in offered.get(words[0], words)]
    paths = re.findall(r"\b((?:examples|tests|tools|julia)/[\w/]+(?:\.\w+)?)", text)
    paths += [f"benchmarks/{name}" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert not [path for path in paths if not any(ROOT.glob(f"{path}*"))]


@pytest.mark.no_julia
def test_the_reference_lists_every_environment_variable():
    shipped = [
        text for file, text in sources().items() if "test" not in file.relative_to(ROOT).parts
    ]
    read = set(re.findall(r'"(PYBRIDGE_[A-Z_]+)"', "".join(shipped)))
    assert read == set(re.findall(r"^\| `(PYBRIDGE_\w+)`", prose(REFERENCE), re.MULTILINE))


@pytest.mark.no_julia
@pytest.mark.parametrize(
    "page", [page for page in DOCUMENTS if page.stem != "architecture"], ids=lambda page: page.stem
)
def test_only_the_architecture_page_needs_the_codes_own_words(page):
    words = "lease|loan|rung|stray|ledger|gate|lane|ladder|renewal|backlog|visit|twin"
    assert not re.findall(rf"\b(?:{words})s?\b", prose(page), re.IGNORECASE)


@pytest.fixture(scope="module")
def api_page():
    return runpy.run_path(str(ROOT / "tools/api_page.py"))


def test_the_api_page_is_current(api_page):
    written = API.read_text(encoding="utf-8")
    assert written == api_page["page"]() + "\n", "Run `make api`."
    assert "@ref" not in written


def test_every_public_name_has_a_docstring(api_page):
    assert api_page["undocumented"]() == []


@pytest.mark.no_julia
def test_the_api_page_misses_no_member_of_a_class(api_page):
    """The page is made from the source's text, which would not show a member that was inherited."""
    for name in pybridge.__all__:
        ours = [c for c in getattr(getattr(pybridge, name), "__mro__", ()) if is_ours(c)]
        found = {key for c in ours for key, value in vars(c).items() if is_method(key, value)}
        listed = {member.name for member in api_page["members"](api_page["definition"](name))}
        assert found == listed - {"__call__"}


def is_ours(cls):
    return cls.__module__.startswith("pybridge")


def is_method(name, value):
    kinds = (types.FunctionType, property, functools.cached_property, classmethod, staticmethod)
    return not name.startswith("_") and isinstance(value, kinds)


@pytest.mark.no_julia
def test_each_name_on_the_api_page_has_an_anchor_of_its_own():
    assert len(anchors(API)) == len(set(anchors(API)))
