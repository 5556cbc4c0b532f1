"""Packages that use the bridge while they, or those that depend on them, precompile."""

import os

import pytest
from children import JULIA_HOSTS, own_depot, run_julia, run_python, slow_after_first

from pybridge._hosts.locate import find_julia


def write_packages(folder, **bodies):
    for name, body in bodies.items():
        (folder / f"{name}.jl").write_text(f"module {name}\n{body}\nend")
    return own_depot(folder / "depot")


@pytest.mark.parametrize("host", slow_after_first(JULIA_HOSTS))
def test_init_may_use_the_bridge_and_a_cache_may_keep_no_lease(host, tmp_path):
    env = write_packages(
        tmp_path,
        Backbones=f"""
        using PyBridge{", PythonCall" * (host == "pythoncall")}
        const numpy, weights = Ref{{PyBridge.Object}}(), Ref{{Any}}()
        function __init__()
            numpy[] = PyBridge.pyimport("numpy")
            weights[] = borrow(numpy[].ones(3))
            {'PyBridge.govern!(); pyimport("math").sqrt(4)' * (host == "pythoncall")}
            @scope PyBridge.pyimport("builtins").list(PyBridge.pyimport("builtins").map(abs, (1,)))
            PyBridge.reclaim()
        end
        """,
        Experiments="""
        using Backbones, PyBridge
        const ALIAS, TOTAL = Backbones.numpy, sum(Backbones.weights[])
        const COPY = deepcopy(Backbones.weights[])
        struct Hiding end
        @eval Base.parent(::Hiding) = $(Backbones.numpy[])
        """,
        Eager="""
        using Backbones, PyBridge
        const FINE = 1
        const TAKEN = Backbones.numpy[]
        nested = (a = Dict(1 => view(Backbones.weights[], 1:2)),)
        const RELEASED = borrow(TAKEN.ones(10^7))
        release!(RELEASED)
        @eval spliced() = $TAKEN
        module Inner
        using PyBridge
        const MATH = PyBridge.pyimport("math")
        end
        """,
    )
    code = """
    push!(LOAD_PATH, ARGS[1])
    Base.compilecache(Base.identify_package("Experiments"))
    using Experiments, PyBridge
    println(Experiments.ALIAS[].sqrt(9.0), ' ', Experiments.TOTAL, ' ', sum(Experiments.COPY))
    try parent(Experiments.Hiding()).pi catch err; println(typeof(err)) end
    using Eager
    """
    done = run_julia("-e", code, tmp_path, host=host, env=env, status=1)
    assert done.stdout.splitlines()[:2] == ["3.0 3.0 3.0", "PyBridge.ReleasedError"]
    holders = "`Eager.Inner.MATH`, `Eager.RELEASED`, `Eager.TAKEN`, `Eager.nested`, `Eager.spliced`"
    assert f"One is held by {holders}." in done.stdout + done.stderr
    assert not list(tmp_path.glob("depot/compiled/*/Eager*.ji"))


@pytest.mark.slow
def test_a_precompilation_that_python_sets_off_uses_that_python(tmp_path):
    env = write_packages(
        tmp_path,
        Backbones="""
        using PyBridge
        const prefix = Ref("")
        __init__() = prefix[] = PyBridge.pyimport("sys").prefix
        """,
        Experiments="using Backbones\nconst PREFIX = Backbones.prefix[]",
    )
    env |= {"JULIA_LOAD_PATH": f"{tmp_path}{os.pathsep}", "PYBRIDGE_PYTHON": None, "PATH": tmp_path}
    code = """
    import sys, pybridge
    assert pybridge.seval("using Experiments; Experiments.PREFIX") == sys.prefix
    """
    run_python(code, env=env | {"PYBRIDGE_JULIA": find_julia().executable})
    assert list(tmp_path.glob("depot/compiled/*/Experiments*.ji"))
