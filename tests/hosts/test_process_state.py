"""The process is left as it was found: its streams, signals, locale, faults and exit."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from children import (
    PYTHON_HOSTS,
    UNOPTIMISED,
    own_depot,
    python_host,
    run,
    run_julia,
    run_python,
    run_warm,
    slow,
    slow_after_first,
)

from pybridge import seval

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
each_host = pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))


@contextlib.contextmanager
def started(code, host="direct"):
    """A child whose three streams are pipes."""
    env = os.environ | {name: str(value) for name, value in python_host(host).items()}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, env=env, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


@each_host
def test_starting_julia_changes_nothing_that_it_need_not(host):
    code = """
    import ctypes, locale, os, signal, subprocess, sys, pybridge
    def action(number):
        buffer = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).sigaction(number, None, buffer)
        return buffer.raw[:8]
    def state():
        return (
            [action(number) for number in range(1, 32) if number != signal.SIGSEGV],
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
            [os.get_blocking(descriptor) for descriptor in range(3)],
            locale.setlocale(locale.LC_ALL),
            subprocess.check_output("env | grep -v -e JULIA -e ^PYTHON=", shell=True),
        )
    os.environ["LC_ALL"] = "C.UTF-8"
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, print)
    os.environ.pop("PYBRIDGE_PYTHON", None)  # set here if an earlier test started Julia
    before = state()
    pybridge.seval("println(stderr, 1)")
    assert os.environ.pop("PYBRIDGE_PYTHON") == sys.executable  # precompilation needs it
    print(state() == before or (before, state()))
    """
    with started(code, host) as child:
        assert child.communicate(timeout=300) == ("True\n", "1\n")


@each_host
def test_signals_sent_to_a_stopped_job_reach_pythons_handlers(host):
    code = """
    import os, signal, time, pybridge
    pybridge.seval("1")
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
    print("ready", flush=True)
    for _ in range(10_000):
        time.sleep(0.01)
    """
    with started(code, host) as child:
        assert child.stdout.readline() == "ready\n"
        for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGQUIT") * 3:
            for number in (signal.SIGSTOP, getattr(signal, name), signal.SIGCONT):
                time.sleep(0.02)
                child.send_signal(number)
            assert child.stdout.readline() == f"{getattr(signal, name):d}\n"


@each_host
def test_signals_all_through_the_start_wait_for_its_end(host):
    code = """
    import signal, pybridge
    heard = set()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: heard.add(number))
    print("ready", flush=True)
    print(pybridge.seval("1 + 1"), len(heard), flush=True)
    input()
    """
    with started(code, host) as child:
        child.stdout.readline()
        maps = f"/proc/{child.pid}/maps"
        while "/sys.so" not in run(["cat", maps]).stdout:  # Julia's image
            time.sleep(0.005)
        for number in (signal.SIGINT, signal.SIGTERM) * 3:
            time.sleep(0.02)
            child.send_signal(number)
        assert child.stdout.readline() == "2 2\n"


CHURN = """Threads.@threads for _ in 1:2
    for i in 1:100_000
        sum(Base.inferencebarrier(zeros(100)))
        i % 20_000 == 0 && GC.gc(false)
    end
end"""


@pytest.mark.parametrize(
    ("before", "after", "reports"),
    [("enable", "", True), slow("", "enable", True), slow("enable", "disable", False)],
)
def test_faulthandler_gets_real_faults_and_none_of_julias(before, after, reports):
    code = f"""
    import ctypes, faulthandler, resource, pybridge
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    getattr(faulthandler, {before!r}, int)()
    pybridge.seval("1")
    getattr(faulthandler, {after!r}, int)()
    pybridge.seval({CHURN!r})
    pybridge.seval("down(n) = down(n + 1) + 1; try down(1) catch; println(:survived) end")
    ctypes.string_at(1)
    """
    done = run_python(code, env={"JULIA_NUM_THREADS": 2}, status=-signal.SIGSEGV, timeout=120)
    assert done.stdout == "survived\n" and ("in string_at" in done.stderr) == reports


def test_julia_keeps_its_faults_when_python_restores_every_handler():
    """As Lightning does at the end of `fit`."""
    code = f"""
    import ctypes, resource, signal, pybridge
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pybridge.seval("1")
    for number in signal.valid_signals() - {{signal.SIGKILL, signal.SIGSTOP}}:
        signal.signal(number, signal.getsignal(number))
    pybridge.seval({CHURN!r})
    pybridge.seval("down(n) = down(n + 1) + 1; try down(1) catch; println(:survived) end")
    ctypes.string_at(1)
    """
    done = run_python(code, env={"JULIA_NUM_THREADS": 2}, status=-signal.SIGSEGV, timeout=120)
    assert done.stdout == "survived\n"


def test_julias_threads_can_collect_after_a_python_with_faulthandler_has_ended():
    code = f"""
    atexit() do
        {CHURN}
        print("survived")
    end
    using PyBridge
    PyBridge.pyimport("faulthandler").enable()
    """
    assert run_julia(UNOPTIMISED, "-e", code, env={"JULIA_NUM_THREADS": 2}).stdout == "survived"


def test_children_and_handlers_when_julia_is_first():
    python = """
import faulthandler, multiprocessing, os, signal, subprocess, sys, time
faulthandler.enable()
for number in (signal.SIGTERM, signal.SIGUSR1):
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=time.sleep, args=(60,))
        worker.start()
        os.kill(worker.pid, number)
        worker.join(30)
        print(worker.exitcode == -number)
    for close_fds in (True, False):
        child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=-1, close_fds=close_fds)
        child.send_signal(number)
        print(child.wait(30) == -number)
    heard = []
    signal.signal(number, lambda *_: heard.append(1))
    os.kill(os.getpid(), number)
    time.sleep(0.2)
    print(heard == [1])
    signal.signal(number, signal.SIG_DFL)
"""
    code = f'using PyBridge; PyBridge.pyimport("builtins").exec(ARGS[1], Dict()); {CHURN}'
    done = run_julia(UNOPTIMISED, "-e", code, python, env={"JULIA_NUM_THREADS": 2}, timeout=300)
    assert done.stdout.split() == ["True"] * 10


@each_host
@pytest.mark.parametrize("on_worker", [False, slow(True)])
def test_julias_exit_ends_python_properly(tmp_path, host, on_worker):
    code = f"""
    import atexit, sys, threading, pybridge
    atexit.register(lambda: print("Python's hook", pybridge.seval("1 + 1")))
    pybridge.seval('atexit(status -> println("Julia\\'s hook ", status))')
    def train():
        with open(sys.argv[1], "w") as log:
            log.write("0.25")
            print("epoch 1")
            pybridge.seval("exit(3)")
    worker = threading.Thread(target=train)
    (worker.start(), worker.join()) if {on_worker} else train()
    """
    done = run_python(code, tmp_path / "log", host=host, status=3, timeout=300)
    assert done.stdout.splitlines() == ["epoch 1", "Julia's hook 3", "Python's hook 2"]
    assert ((tmp_path / "log").read_text(), done.stderr) == ("0.25", "")


def test_a_hook_registered_before_the_start_can_call_julia():
    code = """
    import atexit, pybridge
    atexit.register(lambda: print(pybridge.seval("saved")))
    pybridge.seval("saved = 7")
    """
    assert run_python(code).stdout == "7\n"


def test_output_keeps_its_order_and_its_bytes_through_a_pipe_that_a_thread_drains():
    code = """
    import os, threading, pybridge
    source, sink = os.pipe()
    original, parts = os.dup(1), []
    os.dup2(sink, 1)
    reader = threading.Thread(target=lambda: parts.extend(iter(lambda: os.read(source, 999), b"")))
    reader.start()
    print("a")
    pybridge.seval('''write(stdout, 0xff)
        Threads.@threads for _ in 1:4000; println("x"^49, "y"^50); end''')
    print("b", flush=True)
    os.dup2(original, 1)
    os.close(sink)
    pybridge.seval("close(stdout.original)")  # Julia's own copy of the pipe
    reader.join()
    print(b"".join(parts) == b"a\\n\\xff" + (b"x" * 49 + b"y" * 50 + b"\\n") * 4000 + b"b\\n")
    """
    assert run_warm(code, env={"JULIA_NUM_THREADS": 4}, timeout=120).stdout == "True\n"


def test_the_loader_can_report_a_precompilation_and_its_failure(tmp_path):
    for name, body in (("Whole", "const ANSWER = 42"), ("Broken", 'error("a missing part")')):
        (tmp_path / name / "src").mkdir(parents=True)
        (tmp_path / name / "src" / f"{name}.jl").write_text(f"module {name}\n{body}\nend")
        uuid = f"{len(name)}b0e6f2c-8d51-4a37-b6c4-5f1d2a9e7c43"
        (tmp_path / name / "Project.toml").write_text(f'name = "{name}"\nuuid = "{uuid}"')
    code = """
    import sys, pybridge
    for name in ("Whole", "Broken"):
        pybridge.seval("p -> (Base.set_active_project(p); push!(LOAD_PATH, p); 0)")(
            f"{sys.argv[1]}/{name}"
        )
        try:
            print(pybridge.seval(f"using {name}; {name}.ANSWER"))
        except pybridge.JuliaError as error:
            print(error, file=sys.stderr)
    """
    done = run_warm(code, tmp_path, env=own_depot(tmp_path / "depot"))
    assert done.stdout == "42\n"
    assert "a missing part" in done.stderr and "SYSTEM" not in done.stderr


def test_output_follows_sys_stdout_and_julias_own_redirection(tmp_path):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        seval("""path -> begin
            foreach(byte -> write(stdout, byte), codeunits("é\\n"))
            open(file -> redirect_stdout(() -> print("hidden"), file), path, "w")
            display(:shown)
            run(pipeline(`echo child`; stdout))
            @info "logged"
        end""")(str(tmp_path / "file"))
    assert out.getvalue().split()[:3] == ["é", ":shown", "child"] and "logged" in out.getvalue()
    assert (tmp_path / "file").read_text() == "hidden"


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.no_julia
def test_the_allocator_is_tuned_only_on_request(asked):
    code = f"""
    import torch, pybridge
    from pybridge._governor import readings
    if {asked}:
        pybridge.govern()
    kept, collected = [], False
    for _ in range(40):
        kept.append(torch.ones(2**22))
        collected |= pybridge.maybe_reclaim()
    print(collected, readings.keep_freed_pages.cache_info().currsize)
    """
    assert run_warm(code).stdout == f"True {asked:d}\n"


@pytest.mark.no_julia
def test_another_projects_tests_import_nothing_of_ours(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys\ndef test(): assert not {'pybridge', 'torch', 'psutil'} & sys.modules.keys()"
    )
    run([sys.executable, "-m", "pytest", "-p", "no:xdist"], cwd=tmp_path)


@pytest.mark.slow
def test_a_half_with_another_contract_is_refused(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import pybridge._contract as contract\ncontract.JULIA_SERVES += ' newer'"
    )
    code = 'using PyBridge; print(@scope sum(borrow(PyBridge.pyimport("numpy").ones(2))))'
    done = run_julia(UNOPTIMISED, "-e", code, env={"PYTHONPATH": tmp_path}, status=1)
    assert "disagree on newer. Install both from one release" in done.stderr
    code = "import pybridge; pybridge.seval('1')"
    assert "disagree on newer" in run_python(code, env={"PYTHONPATH": tmp_path}, status=1).stderr


PROFILED = "using Profile; @profile sum(sin, 1:10^7); print(!isempty(Profile.fetch()))"


@each_host
def test_julias_profiler_is_refused_where_its_signal_would_end_python(host):
    code = f"""
    import pybridge, pytest
    with pytest.raises(pybridge.JuliaError, match="SIGUSR1.*from a Julia program"):
        pybridge.seval({PROFILED!r})
    print(pybridge.seval("Profile.Allocs.@profile sum(rand(9)); 1"))
    """
    assert run_warm(code, host=host).stdout == "1\n"


def test_julias_profiler_works_in_a_julia_program():
    code = f'using PyBridge; PyBridge.pyimport("sys"); {PROFILED}'
    assert run_julia(UNOPTIMISED, "-e", code).stdout == "true"
