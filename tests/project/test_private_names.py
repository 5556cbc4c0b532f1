"""The private names of torch and of Julia each stay in one file, and each of them exists."""

import ast
import functools
import pkgutil
import re

import pytest
import torch
from children import ROOT

from pybridge import JuliaError, seval
from pybridge import _torch_private as private

PYTHON = [file for file in (ROOT / "pybridge").rglob("*.py") if file.name != "_torch_private.py"]
JULIA = [file for folder in ("src", "ext") for file in (ROOT / "julia" / folder).rglob("*.jl")]
PRIVATE_JL = ROOT / "julia/src/abi/private.jl"

# Python's own, or of its named tuples.
NOT_TORCHS = """_asdict _current_frames _exit _fields _getframe _handle _make _name _replace
    _run_exitfuncs _xoptions"""
# Julia's manual describes these, though it does not mark them as public.
IN_THE_MANUAL = """AbstractArrayStyle BroadcastStyle Cartesian Checked DefaultArrayStyle SizeUnknown
    broadcasted checked_length deepcopy_internal eval include instantiate literal_pow llvmcall
    broadcastable materialize! showarg"""


@pytest.mark.no_julia
@pytest.mark.parametrize("path", (private.NEEDED | private.OPTIONAL).values())
def test_torch_has_the_name(path):
    if ("_cuda_" in path or "_host_" in path) and not torch.backends.cuda.is_built():
        pytest.skip("only a CUDA build of torch has it")
    if path in private.OPTIONAL.values() and torch.__version__ < "2.13":
        pytest.skip("an older torch need not have it")
    assert pkgutil.resolve_name(path) is not None


@pytest.mark.no_julia
def test_torchs_objects_have_the_attributes():
    module = torch.nn.BatchNorm1d(1)
    view = module.weight[:1]
    assert private.base(view) is module.weight and private.version(view) > 0
    assert private.storage_id(view.untyped_storage())
    tables = private.own_parameters(module), private.own_buffers(module), private.children(module)
    assert tables == tuple(getattr(module, name) for name in private.MODULE_TABLES)
    assert private.unsaved_buffer_names(module) == set()
    assert getattr(view, private.TENSOR_HOOKS) is None
    assert getattr(view, private.GRADIENT_HOOKS) is None
    assert any(private.HOOK_TABLE_SUFFIX in name for name in vars(module))
    assert any(name.startswith(private.SAVED_PREFIX) for name in dir(view.exp().grad_fn))
    assert all(hasattr(torch.UntypedStorage, name) for name in private.STORAGE_MOVES)
    assert callable(getattr(torch.autograd, private.BACKWARD_ENGINE))


@pytest.mark.no_julia
def test_no_other_file_uses_one_of_torchs():
    nodes = [node for file in PYTHON for node in ast.walk(ast.parse(file.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in attributes if re.match(r"_[^_]", node.attr)}
    assert used - ours - set(NOT_TORCHS.split()) == set()
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert [name for name in modules if re.match(r"torch.*\._", name)] == []


@functools.cache
def imported_from_julia():
    lists = re.findall(
        r"^(?:using|import) ([A-Z][\w.]+):\s((?:.*,\n)*.*)", PRIVATE_JL.read_text(), re.M
    )
    return [(module, name) for module, names in lists for name in re.findall(r"\w+!?", names)]


def test_julia_has_each_name():
    is_defined = seval("(m, name) -> isdefined(include_string(PyBridge, m), Symbol(name))")
    assert len(imported_from_julia()) > 50
    assert [pair for pair in imported_from_julia() if not is_defined(*pair)] == []
    has_symbol = seval(
        "name -> try; @eval cglobal($(QuoteNode(Symbol(name)))); true; catch; false end"
    )
    symbols = set(re.findall(r"\b(?:jl|uv)_\w+", PRIVATE_JL.read_text()))
    assert [name for name in symbols if not has_symbol(name)] == []


def test_no_other_file_uses_one_of_julias():
    if seval('VERSION < v"1.12"'):
        pytest.skip("an older Julia does not mark its public names")
    code = "".join(file.read_text() for file in JULIA if file != PRIVATE_JL)
    code = re.sub(r"#.*", "", code)
    modules = "Base|Core|GC|Broadcast|Threads|Serialization|LinearAlgebra|Meta|Sys"
    used = set(re.findall(rf"(?<![\w.])({modules})\.([A-Za-z_][\w!]*)", code))
    is_public = seval("""(m, name) -> any(
        home -> Base.ispublic(home, Symbol(name)), (include_string(PyBridge, m), Base))""")
    assert {name for m, name in used if not is_public(m, name)} - set(
        IN_THE_MANUAL.split()
    ) == set()
    assert re.findall(r"\b(?:jl|uv)_\w+", code) == []


def test_a_newer_julia_is_refused_as_it_loads_pybridge():
    check = seval("version -> PyBridge.check_version(VersionNumber(version))")
    check("1.12.9")
    with pytest.raises(JuliaError, match=r"1\.13\.0-rc1 is newer.*pybridge setup") as caught:
        check("1.13.0-rc1")
    assert caught.value.type == "SetupError"
