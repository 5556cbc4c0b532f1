"""Every Python and Julia example in the manual runs, each in a process of its own."""

import re

import pytest
from children import ROOT, UNOPTIMISED, need_julia_package, need_saved_tensors, run_julia, run_warm

import pybridge

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(language, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(
        re.findall(r"```(python|julia)\n(.*?)```", page.read_text(), re.DOTALL), start=1
    )
]


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, tmp_path):
    assert "assert " in code, "an example checks its own result"
    if language == "python":
        for name in re.findall(r"using (\w+)", code):
            need_julia_package(name)
        if "graph_bytes" in code:
            need_saved_tensors()
        run_warm(code)
        return
    packages = set(re.search(r"^using (.*)", code, re.MULTILINE)[1].split(", ")) - {
        "PyBridge",
        "Random",
    }
    for name in sorted(packages):
        need_julia_package(name)
    script = tmp_path / "example.jl"
    script.write_text(code)
    run_julia(UNOPTIMISED, script, host="pythoncall" if packages else "direct")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target).read_text(errors="replace")  # it may be an image
        headings = {
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))
            for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        }
        assert not anchor or anchor in headings


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`([^`]+)`", (ROOT / "docs/api.md").read_text()))
    in_julia = pybridge.seval(
        "Any[String.(names(PyBridge))..., String.(PyBridge.QUALIFIED_API)...]"
    )
    assert {*pybridge.__all__, *in_julia} - {"PyBridge"} <= listed
