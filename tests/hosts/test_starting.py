"""Starting one runtime from the other, and what is said when that cannot be done."""

import sys
import tomllib

import pytest
from children import (
    PYTHON_HOSTS,
    ROOT,
    UNOPTIMISED,
    copy_julia_package,
    julia_environment,
    own_depot,
    python_host,
    run,
    run_julia,
    run_python,
    run_warm,
    slow_after_first,
)

import pybridge

START = "import pybridge; pybridge.seval('1')"


def test_importing_and_cleaning_up_start_nothing(tmp_path):
    code = """
    import sys, pybridge
    with pybridge.scope():
        pybridge.reclaim()
    assert not any(pybridge.stats().values())
    assert not {"torch", "juliacall", "juliapkg"} & sys.modules.keys()
    """
    run_python(code, env={"PYBRIDGE_JULIA": tmp_path / "none", "PYBRIDGE_HOME": tmp_path / "home"})
    assert not list(tmp_path.iterdir())


def test_a_scope_opened_before_julia_starts_counts():
    code = """
    import pybridge
    with pybridge.scope():
        pybridge.seval('h = borrow(PyBridge.pyimport("numpy").ones(2)); nothing')
        print(pybridge.stats()["borrowed"])
    print(pybridge.stats()["borrowed"])
    """
    assert run_python(code).stdout.split() == ["1", "0"]


@pytest.mark.slow
def test_the_in_process_tests_pass_under_juliacall():
    files = ["gate/test_calls", "exchange/test_tensors", "exchange/test_ownership"]
    files = [f"tests/{name}.py" for name in (*files, "objective/test_objective")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    assert " passed" in run(command, env=python_host("juliacall"), cwd=ROOT, timeout=1200).stdout


def test_a_ready_juliacall_is_chosen_and_shared():
    code = """
    import sys, pybridge
    pybridge.seval("shared = 7")
    print(sys.modules["juliacall"].Main.shared)
    """
    assert run_python(code, host="juliacall", env={"PYBRIDGE_HOST": None}).stdout == "7\n"


@pytest.mark.slow
def test_an_imported_juliacall_is_joined():
    code = """
    import sys
    from pybridge._hosts import libjulia, locate
    libjulia.settle_openssl(locate.find_julia(), needed=True)
    from juliacall import Main
    import pybridge, torch
    Main.seval("shared = 7")
    print(pybridge.seval("shared"), Main.seval("x -> sum(borrow(x))")(torch.ones(3)))
    """
    assert run_python(code, host="juliacall", env={"PYBRIDGE_HOST": None}).stdout == "7 3.0\n"


def test_julia_project_is_honoured(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/Mine.jl").write_text("module Mine\nanswer() = 42\nend")
    uuid = "7a1f3c1e-52d4-4c0b-9a55-0d7a3f6f2b10"
    (tmp_path / "Project.toml").write_text(f'name = "Mine"\nuuid = "{uuid}"')
    code = "import pybridge; print(pybridge.seval('using Mine; Mine.answer()'))"
    assert run_python(code, env={"JULIA_PROJECT": tmp_path}).stdout == "42\n"


@pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))
def test_python_keeps_its_signals_and_exit_status(host):
    code = """
    import os, signal, sys, time, ssl, torch, pybridge
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    lent = pybridge.seval("x -> (global kept = keep(x); ones(3))")(torch.ones(3))
    pybridge.seval('atexit(() -> println("Julia ended"))')
    pybridge.seval("Threads.@threads for _ in 1:4 GC.gc() end")
    try:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(60)
    except KeyboardInterrupt:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    """
    done = run_python(code, host=host, env={"JULIA_NUM_THREADS": 4}, status=7)
    assert done.stdout == "Julia ended\n"
    assert "signal" not in done.stderr


def test_exchange_falls_back_on_dunder_dlpack():
    code = """
    import torch, pybridge
    torch.Tensor.__dlpack_c_exchange_api__ = None
    t = torch.zeros(2, requires_grad=True)
    print(pybridge.seval("x -> (x .+= 1) .* 2")(t).tolist(), t.tolist(), pybridge.stats()["lent"])
    """
    assert run_warm(code).stdout == "[2.0, 2.0] [1.0, 1.0] 0\n"


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (None, "found no Julia executable"),
        ("echo julia version 1.9.4", "Julia 1.9.4, which is too old"),
        ("echo julia version 1.13.0", "Julia 1.13.0, which is newer than pybridge supports"),
        ("echo hello", "is not Julia"),
        ("echo broken >&2; exit 3", "status 3. broken"),
    ],
)
def test_an_unfit_julia(tmp_path, body, cause):
    julia = tmp_path / "julia" if body is None else script(tmp_path / "julia", body)
    error = run_python(START, env={"PYBRIDGE_JULIA": julia}, status=1).stderr
    assert "SetupError" in error and cause in error and "Point PYBRIDGE_JULIA" in error


def test_no_julia_at_all(tmp_path):
    env = {"PYBRIDGE_JULIA": None, "PYBRIDGE_HOME": tmp_path, "PATH": tmp_path}
    assert "found no Julia. Run `pybridge setup`" in run_python(START, env=env, status=1).stderr


def test_julia_behind_a_launcher(tmp_path):
    real = pybridge.seval("joinpath(Sys.BINDIR, Base.julia_exename())")
    launcher = script(tmp_path / "julia", f'exec "{real}" "$@"')
    code = "import pybridge; print(pybridge.seval('1 + 1'))"
    assert run_python(code, env={"PYBRIDGE_JULIA": launcher}).stdout == "2\n"


@pytest.mark.parametrize(
    ("host", "cause"), [("other", "direct or juliacall"), ("juliacall", "setup --juliacall")]
)
def test_a_host_that_cannot_be_had(tmp_path, host, cause):
    env = {"PYBRIDGE_HOST": host, "PYTHON_JULIAPKG_PROJECT": tmp_path, "PYTHON_JULIACALL_EXE": None}
    assert cause in run_python(START, env=env, status=1).stderr


IMPORT_SYS = 'using PyBridge; PyBridge.pyimport("sys")'


def test_no_python(tmp_path):
    error = run_julia(
        UNOPTIMISED, "-e", IMPORT_SYS, env={"PYBRIDGE_PYTHON": tmp_path / "no"}, status=1
    ).stderr
    assert "found no Python" in error and "PYBRIDGE_PYTHON" in error


def test_a_python_without_a_shared_library(tmp_path):
    # The real interpreter and the real probe, with the build settings of a static Python.
    (tmp_path / "sitecustomize.py").write_text(
        "import sysconfig\nsysconfig.get_config_vars().update(INSTSONAME='lib.a', LDVERSION='0')"
    )
    error = run_julia(UNOPTIMISED, "-e", IMPORT_SYS, env={"PYTHONPATH": tmp_path}, status=1).stderr
    assert "has no shared library" in error and "--enable-shared" in error


def test_the_halves_have_one_version():
    project = tomllib.loads((ROOT / "julia/Project.toml").read_text())
    assert project["version"] == pybridge.__version__


@pytest.mark.slow
def test_halves_of_different_versions_are_refused_from_both_sides(tmp_path):
    other = copy_julia_package(tmp_path / "julia")
    project = other / "Project.toml"
    project.write_text(project.read_text().replace(f'"{pybridge.__version__}"', '"9.9.9"'))
    code = """
    using PyBridge
    try PyBridge.pyimport("torch") catch err; showerror(stdout, err) end
    """
    env = {"JULIA_LOAD_PATH": f"{other}:@stdlib"} | own_depot(tmp_path / "depot")
    from_julia = run_julia(UNOPTIMISED, "-e", code, env=env).stdout
    from_python = run_python(START, env=julia_environment() | env, status=1).stderr
    for message in (from_julia, from_python):
        assert "PyBridge 9.9.9" in message and f"pybridge {pybridge.__version__}" in message
        assert "pybridge julia-path" in message
