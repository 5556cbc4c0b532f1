"""Writes docs/api.md from the docstrings of both languages. `make api` runs it.

Python's source is parsed, because the text of a live signature differs between versions of Python
and of torch. Julia gives only the raw text of PyBridge's own docstrings, so neither its version nor
a loaded extension changes the page.
"""

import ast
import copy
import re
import textwrap
from pathlib import Path

import pybridge

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/api.md"
WIDTH = 100

# Each topic's page of the manual, its Python names and its Julia names.
TOPICS = {
    "Training": (
        "training.md",
        "JuliaOptimizer Objective",
        "Objective evaluate accumulate! value_and_gradient fg! hvp! sync!",
    ),
    "Curvature": ("curvature.md", "Operator", "hessian jacobian gauss_newton Operator"),
    "Sharing arrays and calling": (
        "calling.md",
        "seval include JuliaValue scope keep nogil",
        "pyimport Object borrow lend TensorHandle StridedHandle TorchArray release! @scope scope "
        "keep nogil",
    ),
    "Gradients through both languages": (
        "calling.md#gradients",
        "differentiable JuliaOperation",
        "TorchFunction TorchLayer weights load_weights!",
    ),
    "Memory": (
        "memory.md",
        "govern maybe_reclaim reclaim Reclaimed report Report Holder DeviceUse release to_host "
        "isolated retry_on_oom stats trace Recorder assert_no_leaks",
        "govern! maybe_reclaim reclaim report retry_on_oom stats trace! assert_no_leaks",
    ),
    "Errors": (
        "calling.md#errors",
        "JuliaError SetupError",
        "PythonError SetupError ExchangeError ReleasedError ReadOnlyError ThreadError "
        "MemoryExhaustedError",
    ),
}

INTRODUCTION = """\
# API

<!-- Do not edit this page. Edit the docstrings, and run `make api`. -->

These are all the public names, and later releases will keep them. Every other name is private.
Python's are in the module `pybridge`. Julia exports {exported},
and its other names need `PyBridge.` before them.

A *handle* is a Julia array on the memory of a Python tensor. A *scope* is a block of code that
releases its handles when it ends. The *host* is the CPU and its memory, as against a *device* such
as a GPU. An error thrown in Julia reaches Python as a `JuliaError`, whose `type` names it.
"""

JULIA_DOCSTRINGS = """
let docs = Docs.meta(PyBridge)
    texts(name) = (found = get(docs, Docs.Binding(PyBridge, name), nothing)) === nothing ? () :
        Tuple(join(found.docs[signature].text) for signature in found.order)
    public = setdiff([names(PyBridge); PyBridge.QUALIFIED_API...], [:PyBridge])
    Tuple((String(name), name ∉ PyBridge.QUALIFIED_API, texts(name)) for name in public)
end
"""

Definition = ast.FunctionDef | ast.ClassDef


def definition(name: str, module: str = "pybridge") -> Definition:
    """The `def` or `class` statement of a name, found by following the imports."""
    path = ROOT / "julia/pysrc" / module.replace(".", "/")
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in reversed(tree.body):  # the last of several overloads has the docstring
        if isinstance(node, Definition) and node.name == name:
            return node
    for other in ast.walk(tree):
        if isinstance(other, ast.ImportFrom) and any(x.name == name for x in other.names):
            return definition(name, str(other.module))
    raise LookupError(f"{path} neither defines nor imports {name}")


def decorators(node: Definition) -> list[str]:
    return [ast.unparse(x) for x in node.decorator_list]


def members(node: Definition) -> list[ast.FunctionDef]:
    """A class's public methods and properties, and its `__call__` if that has a docstring."""
    return [
        x
        for x in (node.body if isinstance(node, ast.ClassDef) else [])
        if isinstance(x, ast.FunctionDef)
        and (not x.name.startswith("_") or (x.name == "__call__" and ast.get_docstring(x)))
        and not any(name.endswith((".setter", "overload")) for name in decorators(x))
    ]


def type_text(annotation: ast.expr | None) -> str:
    """An annotation without its quotes, or nothing if it would tell the reader nothing."""
    text = ast.unparse(annotation).replace("'", "") if annotation else ""
    return "" if text in ("Any", "None") else text


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = copy.deepcopy(function.args)
    arguments.posonlyargs = [x for x in arguments.posonlyargs if x.arg != "self"]
    arguments.args = [x for x in arguments.args if x.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            text = type_text(node.annotation)
            node.annotation = ast.Name(text) if text else None
    listed = re.sub(r"(: (?:[^,=\[]|\[[^=]*?\])+)=", r"\1 = ", ast.unparse(arguments))
    is_block = "contextlib.contextmanager" in decorators(function)
    call = name if "property" in decorators(function) else f"{name}({listed})"
    result = type_text(function.returns)
    return f"with {call}:" if is_block else f"{call} -> {result}" if result else call


def heading_code(node: Definition) -> str:
    """How a function is called or a class is made, or the fields of a result."""
    name = f"pybridge.{node.name}"
    if isinstance(node, ast.FunctionDef):
        return signature(name, node)
    if fields := [x for x in node.body if isinstance(x, ast.AnnAssign)]:
        public = [ast.unparse(x) for x in fields if not ast.unparse(x).startswith("_")]
        if public:
            return f"{name}({', '.join(public)})"
    # Only pybridge makes objects of the other classes.
    if node.name in ("JuliaOptimizer", "Objective", "Recorder"):
        (init,) = (x for x in node.body if isinstance(x, ast.FunctionDef) and x.name == "__init__")
        return signature(name, init)
    return name


def code_block(code: str) -> str:
    """Indented, with lines broken only between arguments."""
    lines = ["   "]
    for part in re.split(r"(?<=,) (?![^\[]*\])", code):
        if len(lines[-1]) + len(part) >= WIDTH and lines[-1].strip():
            lines.append("       ")
        lines[-1] += f" {part}"
    return "\n".join(lines)


def markdown(node: Definition) -> str:
    """A docstring, with each section such as `Args:` as a list."""

    def as_list(section: re.Match[str]) -> str:
        entries = textwrap.dedent(section[2]).rstrip()
        entries = re.sub(r"^ +", "  ", entries, flags=re.MULTILINE)
        entries = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", entries, flags=re.MULTILINE)
        return ("" if section[1] == "Args" else f"{section[1]}:\n\n") + f"{entries}\n"

    text = (ast.get_docstring(node) or "").replace("``", "`") + "\n"
    sections = r"^(Args|Attributes|Raises):\n((?: .*\n)+)"
    return re.sub(sections, as_list, text, flags=re.MULTILINE).strip()


def python_entry(name: str) -> str:
    node = definition(name)
    listed = []
    for member in members(node):
        call = signature("obj" if member.name == "__call__" else f"obj.{member.name}", member)
        text = " ".join(markdown(member).split())
        listed.append(f"- `{call}`" + (f"<br>\n  {text}" if text else ""))
    parts = [code_block(heading_code(node)), markdown(node)]
    parts += ["An instance `obj` has:", "\n".join(listed)] if listed else []
    return "\n\n".join(parts)


def julia_docstrings() -> dict[str, tuple[bool, tuple[str, ...]]]:
    """For each public name, whether it is exported, and its docstrings."""
    return {name: (exported, texts) for name, exported, texts in pybridge.seval(JULIA_DOCSTRINGS)}


def title(name: str, language: str) -> str:
    """An anchor has no capitals and no `@`, so a word must tell `Report` from `report`."""
    is_class = language == "Python" and name[0].isupper()
    kind = " class" if is_class else " macro" if name.startswith("@") else ""
    return f"`{name}` ({language}{kind})"


def link(name: str, language: str) -> str:
    anchor = re.sub(r"[^\w-]", "", title(name, language).lower().replace(" ", "-"))
    return f"[`{name}`](#{anchor})"


def julia_entry(texts: tuple[str, ...]) -> str:
    text = "\n\n".join(text.strip("\n") for text in texts)
    return re.sub(r"\[`(?:PyBridge\.)?([^`]+)`\]\(@ref\)", lambda x: link(x[1], "Julia"), text)


def undocumented() -> list[str]:
    """The public names that have no docstring."""
    missing = [f"PyBridge.{name}" for name, (_, texts) in julia_docstrings().items() if not texts]
    for node in map(definition, pybridge.__all__):
        missing += [] if ast.get_docstring(node) else [node.name]
        missing += [f"{node.name}.{x.name}" for x in members(node) if not ast.get_docstring(x)]
    return missing


def page() -> str:
    julia = julia_docstrings()
    for column, public in ((1, set(pybridge.__all__)), (2, set(julia))):
        placed = {name for topic in TOPICS.values() for name in topic[column].split()}
        if placed != public:
            raise LookupError(f"TOPICS in {__file__} must add or drop {sorted(placed ^ public)}")
    exported = ", ".join(f"`{name}`" for name in sorted(julia) if julia[name][0])
    index, sections = ["| Topic | Python | Julia |", "|---|---|---|"], []
    for topic, (guide, in_python, in_julia) in TOPICS.items():
        entries = {
            "Python": {name: python_entry(name) for name in in_python.split()},
            "Julia": {name: julia_entry(julia[name][1]) for name in in_julia.split()},
        }
        cells = [
            ", ".join(link(name, language) for name in entries[language]) for language in entries
        ]
        index.append(f"| {topic} | {' | '.join(cells)} |")
        sections.append(f"## {topic}\n\n[The manual]({guide}) explains these, with examples.")
        for language, texts in entries.items():
            sections += [f"### {title(name, language)}\n\n{text}" for name, text in texts.items()]
    return "\n\n".join(
        [INTRODUCTION.format(exported=exported).strip(), "\n".join(index), *sections]
    )


if __name__ == "__main__":
    PAGE.write_text(f"{page()}\n", encoding="utf-8", newline="\n")
