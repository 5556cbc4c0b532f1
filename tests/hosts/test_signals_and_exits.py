"""Threads, signals, forks, exits and import orders, each in a child process with a time limit."""

import itertools
import re
import shutil
import sys
import textwrap

import pytest
from children import (
    JULIA_HOSTS,
    PYTHON_HOSTS,
    ROOT,
    in_parallel,
    interrupt_when_ready,
    julia_command,
    julia_environment,
    python_host,
    run,
    run_python,
    run_warm,
    slow,
    slow_after_first,
)

from pybridge._hosts.locate import find_julia

CASES = ROOT / "julia/test/process_cases.jl"
CRASH = re.compile(r"signal|Segmentation|Abort|Fatal|fatal|finalizer|Exception ignored|corrupt")

FROM_PYTHON = """
import signal, sys, pybridge
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
pybridge.include(sys.argv[1])
if sys.argv[2] == "exit_with_code":
    pybridge.seval("leave_handles()")
    sys.exit(7)
for case in sys.argv[2].split(","):
    pybridge.seval(case)()
print("done")
"""

# What `--compile=min` does. An embedded Julia has no command line.
INTERPRET = """
import pybridge
pybridge.seval('''let options = Base.JLOptions
    offset = fieldoffset(options, Base.fieldindex(options, :compile_enabled))
    unsafe_store!(Ptr{Int8}(cglobal(:jl_options) + offset), 3)
    nothing
end''')
"""

HOSTS = [*(f"python-{host}" for host in PYTHON_HOSTS), *(f"julia-{host}" for host in JULIA_HOSTS)]
ENDINGS = {"exit_normally": 0, "exit_by_error": 1, "exit_with_code": 7}

every_host = pytest.mark.parametrize(
    "host", [host if host.endswith("-direct") else slow(host) for host in HOSTS]
)


def launch(host, case, threads=1):
    """The command line and the environment."""
    first, name = host.split("-")
    env = {"JULIA_NUM_THREADS": threads, "MALLOC_PERTURB_": 165}
    if first == "python":
        return [sys.executable, "-c", FROM_PYTHON, CASES, case], python_host(name) | env
    return julia_command(CASES, case, name), julia_environment(name) | env


@every_host
def test_threads_native_deleters_and_forks(host):
    cases = "threads_drop_and_collect,python_worker,native_deleter,child_processes"
    command, env = launch(host, cases, threads=4)
    done = run(command, env=env)
    assert done.stdout == "done\n" and not CRASH.search(done.stderr), done.stderr


def check_exit(done):
    assert not CRASH.search(done.stderr), done.stderr
    assert ("on purpose" in done.stderr) == (done.returncode == 1)


@every_host
@pytest.mark.parametrize(
    ("case", "threads"),
    [
        pytest.param(*each, marks=[] if each == ("exit_normally", 4) else pytest.mark.slow)
        for each in itertools.product(ENDINGS, (1, 4))
    ],
)
def test_exit_with_live_handles(host, case, threads):
    command, env = launch(host, case, threads)
    check_exit(run(command, env=env, status=ENDINGS[case], timeout=300))


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("case", ENDINGS)
def test_exit_with_live_handles_again(host, case):
    """With the test above, 30 exits for each host. These look for races, so they start cheaply."""
    for threads in (1, 4) * 4:
        command, env = launch(host, case, threads)
        options = {"env": env, "status": ENDINGS[case], "timeout": 300}
        if host.startswith("python"):
            check_exit(run_warm(INTERPRET + FROM_PYTHON, CASES, case, **options))
        else:
            check_exit(run([command[0], "--compile=min", *command[1:]], **options))


@pytest.mark.parametrize(
    ("host", "threads"),
    [
        pytest.param(*each, marks=[] if each == ("julia-direct", 4) else pytest.mark.slow)
        for each in itertools.product(HOSTS, (1, 4))
    ],
)
def test_ctrl_c_in_a_julia_loop(host, threads):
    # Julia drops a press that comes during one of its own collections, if a finalizer runs next.
    dropped = "error in running finalizer: InterruptException()"
    interrupt_when_ready(*launch(host, "interrupts", threads), times=10, again_after=dropped)


@pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))
@pytest.mark.parametrize("threads", [1, slow(4)])
def test_ctrl_c_in_a_python_loop(host, threads):
    code = """
    import signal, torch, pybridge
    signal.signal(signal.SIGINT, signal.default_int_handler)
    objective = pybridge.Objective(torch.nn.Linear(2, 1), lambda model, x: model(x).sum())
    hold = pybridge.seval("make -> Ref(borrow(make()))")
    update = pybridge.seval("obj -> (obj.parameters .= obj.gradient; nothing)")

    def step():
        with pybridge.scope():
            held = hold(lambda: torch.ones(1000))
            objective(torch.ones(3, 2))
            update(objective)

    for _ in range(5):
        objective.parameters.zero_()
        step()
        assert objective.parameters.tolist() == [3, 3, 3]
        assert pybridge.stats()["borrowed"] == 2
        try:
            print("ready", flush=True)
            while True:
                step()
        except KeyboardInterrupt:
            pass
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    interrupt_when_ready(command, python_host(host) | {"JULIA_NUM_THREADS": threads}, times=5)


IN_ORDER = """
import importlib, sys
for name in sys.argv[1:]:
    module = importlib.import_module(name)
    if name == "pybridge":
        module.seval("shared = 7")
import pybridge, ssl, torch
ssl.create_default_context()
assert pybridge.seval("sum")(torch.ones(3)) == 3
if "juliacall" in sys.argv:
    assert sys.modules["juliacall"].Main.seval("x -> shared * sum(borrow(x))")(torch.ones(3)) == 21
print("done")
"""


@pytest.mark.parametrize("with_juliacall", [False, True])
@pytest.mark.slow
def test_every_import_order(with_juliacall):
    names = ["torch", "pybridge", "ssl", *["juliacall"] * with_juliacall]
    env = python_host("juliacall") if with_juliacall else {}

    def attempt(order):
        done = run_python(IN_ORDER, *order, env=env | {"PYBRIDGE_HOST": "direct"}, status=None)
        if done.returncode == 0 and done.stdout == "done\n":
            return
        # Before pybridge is imported, only juliacall can report its clash with Python's OpenSSL.
        assert with_juliacall and order.index("juliacall") < order.index("pybridge"), done.stderr
        assert done.returncode == 1 and "version `OPENSSL_" in done.stderr, done.stderr

    in_parallel(attempt, itertools.permutations(names))


@pytest.mark.slow
def test_importing_pybridge_first_is_enough_for_juliacall():
    code = (
        "import ssl, torch, pybridge, juliacall; print(pybridge.seval('1'), juliacall.Main.abs(2))"
    )
    assert run_python(code, host="juliacall").stdout == "1 2\n"


@pytest.mark.parametrize("ready", [False, True])
def test_juliacall_may_not_load_a_second_julia(tmp_path, ready):
    env = dict.fromkeys(("PYTHON_JULIACALL_EXE", "PYTHON_JULIACALL_PROJECT"))
    env["PYTHON_JULIAPKG_PROJECT"] = tmp_path
    if ready:  # another install, as far as anything before the load can tell
        julia = find_julia()
        for file in (julia.executable, julia.library):
            (tmp_path / file.parent.name).mkdir(exist_ok=True)
        (tmp_path / "bin/julia").write_text(f'#!/bin/sh\nexec "{julia.executable}" "$@"\n')
        (tmp_path / "bin/julia").chmod(0o755)
        shutil.copy(julia.library, tmp_path / "lib")
        env = {"PYTHON_JULIACALL_EXE": tmp_path / "bin/julia", "PYTHON_JULIACALL_PROJECT": tmp_path}
    code = """
    import importlib.util, pybridge
    pybridge.seval("1")
    assert importlib.util.find_spec("juliacall")
    try:
        import juliacall
    except ImportError as error:
        print(error, pybridge.seval("1 + 1"))
    """
    printed = run_python(code, env=env).stdout
    assert "Two cannot share a process" in printed and printed.endswith(" 2\n")


@pytest.mark.parametrize("imported_before", [False, True])
def test_a_forked_child_does_not_join_a_julia_that_its_parent_never_called(imported_before):
    start = """
    import os, sys
    from pybridge._hosts import libjulia, locate
    libjulia.start(locate.find_julia())
    """
    # As if another package had started Julia, and pybridge were first imported in the child.
    forget = """
    for name in [name for name in sys.modules if name.startswith("pybridge")]:
        del sys.modules[name]
    """
    fork = """
    if os.fork() == 0:
        import pybridge
        pybridge.reclaim()
        try:
            pybridge.seval("GC.gc()")
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    """
    code = start + ("" if imported_before else forget) + fork
    assert "does not survive a fork" in run_python(code, timeout=120).stdout


def test_a_child_forked_before_the_start_has_a_julia_of_its_own():
    code = """
    import os, pybridge
    child = os.fork()
    os.write(1, b"%r " % (pybridge.seval("GC.gc(); getpid()") == os.getpid()))
    if child:
        print(os.wait()[1])
    """
    assert run_python(code, timeout=120).stdout.split() == ["True", "True", "0"]
