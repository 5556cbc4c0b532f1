"""The layers point one way, raw pointers stay in their files, and the contract is whole."""

import ast
import re

import pytest
from children import ROOT

import pybridge
from pybridge import _contract, seval

PYTHON_LAYERS = """_errors _contract _torch_private _hosts _gate _import_guard _exchange
    _pickles _calls _cells _memory
    _governor _ownership _report _recovery _kernels _autograd _objective _optimizer _release
    _isolated _setup _cli __main__"""

# What a layer declares with no method, for a later one or an extension to fill in.
HOOKS = """array_to_python as_operator borrow_argument is_tensor on_torch_device before_reuse
    free_reference starter take_in_changes report_writes"""

WITH_POINTERS = """abi/cpython abi/dlpack ownership/lease exchange/borrow exchange/borrow_torch
    exchange/lend python/object python/contract python/exceptions python/to_python
    python/from_python python/items python/entry python/pulse python/writes
    ownership/watch"""

SOURCE = ROOT / "julia/src"

# For a file: the names that it defines at top level, and the free names that it mentions.
JULIA_NAMES = """
let
    name(x) = x isa Symbol ? x :
        Meta.isexpr(x, :call) && Meta.isexpr(x.args[1], :(::)) ? nothing :
        Meta.isexpr(x, (:call, :where, :curly, :<:, :(::))) ? name(x.args[1]) : nothing
    defined(x) = !(x isa Expr) ? [] :
        x.head in (:toplevel, :macrocall, :const) ? mapreduce(defined, vcat, x.args) :
        x.head in (:struct, :module) ? [name(x.args[2])] :
        x.head in (:function, :macro, :(=), :abstract) ? [name(x.args[1])] : []
    # A name that is called, or is capitalised, and so is no local variable.
    used(x) = !(x isa Expr) ? [] : Meta.isexpr(x, :(::), 2) ? used(Expr(:(::), x.args[2])) : [
        x.head == :call ? x.args[1:1] : [];
        filter(y -> y isa Symbol && isuppercase(first(String(y))), x.args);
        mapreduce(used, vcat, x.args; init = [])]
    strings(names) = Any[String(x) for x in unique(names) if x isa Symbol]
    path -> (tree = Meta.parseall(read(path, String)); strings.((defined(tree), used(tree))))
end
"""


def python_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pybridge"):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("pybridge"))


@pytest.mark.no_julia
def test_python_imports_only_from_lower_layers():
    layers = PYTHON_LAYERS.split()
    upward = []
    for file in set((ROOT / "pybridge").rglob("*.py")) - {ROOT / "pybridge/__init__.py"}:
        own = layers.index(file.relative_to(ROOT / "pybridge").parts[0].removesuffix(".py"))
        for name in set(python_imports(file)) - {"pybridge.__version__"}:
            if name.split(".")[1] not in layers[: own + 1]:
                upward.append((file.name, name))
    assert not upward


def test_julia_uses_only_what_earlier_folders_define():
    files = re.findall(r'include\("(\w+/\w+\.jl)"\)', (SOURCE / "PyBridge.jl").read_text())
    assert sorted(files) == sorted(str(f.relative_to(SOURCE)) for f in SOURCE.glob("*/*.jl"))
    folders = [file.split("/")[0] for file in files]
    assert folders == sorted(folders, key=folders.index)
    read = seval(JULIA_NAMES)
    names = {file: read(str(SOURCE / file)) for file in files}
    home = {}
    for file, folder in zip(files, folders, strict=True):
        home = dict.fromkeys(names[file][0], folders.index(folder)) | home
    assert home["cross"] < home["borrow"] < home["Objective"]
    # The modules in `abi` have their own names, and can see no later ones.
    upward = [
        (file, name)
        for file, folder in zip(files, folders, strict=True)
        for name in names[file][1]
        if folder != "abi" and home.get(name, 0) > folders.index(folder)
    ]
    assert upward == []
    text = "".join((SOURCE / file).read_text() for file in files)
    assert sorted(re.findall(r"^function (\w+) end", text, re.MULTILINE)) == sorted(HOOKS.split())


@pytest.mark.no_julia
def test_raw_pointers_stay_in_their_files():
    found = {
        f"{file.parent.name}/{file.stem}"
        for file in SOURCE.glob("*/*.jl")
        if re.search(r"\b(PyPtr|NULL|incref)\b", file.read_text())
    }
    assert found == set(WITH_POINTERS.split())


def listed(name):
    return set(seval(f"Any[String.(collect(PyBridge.{name}))...]"))


def test_the_halves_list_the_same_names_and_each_exists():
    ours, theirs = listed("PYTHON_SERVES") | listed("EXCHANGE_SERVES"), listed("JULIA_SERVES")
    assert _contract.differences(" ".join(theirs), " ".join(ours)) == ""
    assert "evaluate_code, extra" in _contract.differences(
        " ".join(theirs - {"evaluate_code"}), " ".join(ours | {"extra"})
    )
    assert all(found is not None for found in map(_contract.resolve, ours))
    assert seval("all(name -> isdefined(PyBridge, name), PyBridge.JULIA_SERVES)")
    with pytest.raises(pybridge.JuliaError, match="not in the contract"):
        pybridge._gate.request("borrow")


def test_the_contract_lists_what_is_asked_for_and_nothing_else():
    python = "".join(file.read_text() for file in (ROOT / "pybridge").rglob("*.py"))
    assert set(re.findall(r'request"?\]?\(\s*"([\w!]+)"', python)) == listed("JULIA_SERVES")
    files = [*SOURCE.glob("*/*.jl"), *(ROOT / "julia/ext").rglob("*.jl")]
    julia = "".join(file.read_text() for file in files)
    known = listed("PYTHON_SERVES") | listed("EXCHANGE_SERVES")
    askers = "call|python|ask|ask_torch|ask_engine|ask_about|Data|order|replay|named_copies"
    asked = set(re.findall(rf"\b(?:{askers})\(\s*(?:[\w.]+,\s*)?:(\w+)", julia))
    assert asked | set(re.findall(r"HALF\.(\w+)", julia)) == known | {"resolve"}


@pytest.mark.parametrize("extension", sorted((ROOT / "julia/ext").iterdir()), ids=lambda x: x.stem)
def test_an_extension_uses_only_names_that_exist(extension):
    """Which holds without the extension's package, where nothing else reads it."""
    files = list(extension.glob("*.jl")) or [extension]
    code = re.sub(r"#.*", "", "".join(file.read_text() for file in files))
    imports = re.findall(r"(?:using|import) PyBridge:\s*((?:[\w!@]+,\s*)*[\w!@]+)", code)
    imported = set(re.findall(r"[\w!@]+", " ".join(imports)))
    qualified = set(re.findall(r"\bPyBridge\.([\w!@]+)", code))
    assert imported and ("PyBridge" in imported or not qualified)
    is_defined = seval("name -> isdefined(PyBridge, Symbol(name))")
    assert [name for name in imported | qualified if not is_defined(name)] == []
