"""Python's threads and Julia's tasks at the gate."""

import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from children import (
    PYTHON_HOSTS,
    UNOPTIMISED,
    interrupt_when_ready,
    python_host,
    run_julia,
    run_python,
    run_warm,
    slow,
    slow_after_first,
)
from fixtures import Producer, linear_model

import pybridge
from pybridge import JuliaError, nogil, seval

WORKERS = """
import concurrent.futures, torch, pybridge
def work(n):
    total = pybridge.seval("x -> (GC.gc(false); sleep(0.001); sum(x .+ 1))")
    return total(torch.full((10,), float(n)))
with concurrent.futures.ThreadPoolExecutor(3) as pool:
    assert list(pool.map(work, range(12))) == [10 * (n + 1) for n in range(12)]
for _ in range(4):  # each new thread meets the garbage that the last one left
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(pybridge.seval, "length(Base.inferencebarrier(ones(2^24)))").result()
assert work(0) == 10 and pybridge.stats()["borrowed"] == 0
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    collects = "n = Base.gc_num().pause; GC.gc(false); Base.gc_num().pause > n"
    print(pool.submit(pybridge.seval, collects).result())
"""
LATE = "\"import pybridge; pybridge.seval('1')\""


@pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))
def test_a_worker_thread_may_be_the_one_that_starts_julia(host):
    done = run_warm(WORKERS + "pybridge.seval('println(1)')", host=host, timeout=300)
    assert (done.stdout, done.stderr) == ("True\n1\n", "")


@pytest.mark.parametrize(
    ("host", "code", "collects"),
    [
        ("direct", 'using PyBridge; PyBridge.pyimport("builtins").exec(ARGS[1], Dict())', True),
        slow("pythoncall", "using PythonCall, PyBridge; pyexec(ARGS[1], pydict())", True),
        # Here the main thread cannot be marked, so a worker's call collects nothing.
        slow("pythoncall", f"using PythonCall; pyexec({LATE} * ARGS[1], pydict())", False),
        slow("pycall", 'using PyCall, PyBridge; pybuiltin("exec")(ARGS[1], PyDict())', False),
    ],
)
def test_worker_threads_when_julia_is_first(host, code, collects):
    done = run_julia(UNOPTIMISED, "-e", code, WORKERS, host=host, timeout=300)
    assert done.stdout == f"{collects}\n"


@pytest.mark.slow
def test_a_worker_cannot_load_pybridge_beneath_a_call_of_pythoncalls():
    code = "using PythonCall; pyexec(ARGS[1], pydict())"
    done = run_julia(UNOPTIMISED, "-e", code, WORKERS, host="pythoncall", status=1, timeout=120)
    assert "First run `using PyBridge`" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "handlers", "works"),
    [
        ("juliacall, pybridge", "yes", True),
        ("pybridge, juliacall", None, True),
        ("juliacall, pybridge", None, False),
    ],
)
def test_worker_threads_when_juliacall_started_julia(order, handlers, works):
    code, env = f"import {order}\n{WORKERS}", {"PYTHON_JULIACALL_HANDLE_SIGNALS": handlers}
    done = run_python(code, host="juliacall", env=env, status=None, timeout=300)
    if "OPENSSL_" in done.stderr and order.startswith("juliacall"):
        pytest.skip("juliacall cannot start before pybridge with this Python's OpenSSL")
    assert (done.returncode, done.stdout) == ((0, "True\n") if works else (1, ""))
    assert works or "HANDLE_SIGNALS=yes" in done.stderr


def test_daemon_threads_in_julia_do_not_spoil_the_exit():
    code = """
    import threading, time, pybridge
    spin = pybridge.seval("(f, n) -> for _ in 1:n; f(); zeros(1000); end")
    for f, n in ((spin, 10**9), (pybridge.nogil(spin), 10**9)):
        threading.Thread(target=f, args=(lambda: time.sleep(0.001), n), daemon=True).start()
    time.sleep(2)
    """
    assert run_warm(code, timeout=120).stderr == ""


@pytest.mark.slow
def test_a_timer_fires_while_another_thread_takes_the_event_loops_lock():
    code = """
    import threading, pybridge
    sleeps, done = pybridge.seval("() -> foreach(_ -> sleep(0), 1:5)"), threading.Event()
    locks = pybridge.nogil(pybridge.seval('''() -> begin
        Libc.systemsleep(0.0002)
        Base.iolock_begin()
        Libc.systemsleep(0.001)
        Base.iolock_end()
    end'''))
    worker = threading.Thread(target=lambda: [locks() for _ in iter(done.is_set, True)])
    worker.start()
    sleeper = threading.Thread(target=lambda: [sleeps() for _ in range(1000)])
    sleeper.start()
    sleeper.join()
    done.set()
    print("woke")
    """
    assert run_warm(code, timeout=120).stdout == "woke\n"


def test_too_many_threads_are_refused(monkeypatch):
    function = seval("abs")
    monkeypatch.setattr(pybridge._gate, "MAX_THREADS", 0)
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="pool of threads"):
        pool.submit(function, -1).result()
    assert function(-1) == 1


def test_each_thread_has_its_own_scopes():
    hold, read = seval("make -> Ref(borrow(make()))"), seval("ref -> sum(ref[])")
    with ThreadPoolExecutor(1) as pool:
        with pybridge.scope():
            mine = hold(lambda: torch.ones(2))
            theirs = pool.submit(hold, lambda: torch.ones(3)).result()
        assert read(theirs) == 3
        with pytest.raises(JuliaError, match="ReleasedError"):
            read(mine)
    pybridge.release(theirs)


WAIT_FOR_FLAG = """(flag, seconds) -> begin
    deadline = time() + seconds
    while flag[1] == 0 && time() < deadline
        Libc.systemsleep(0.001)
    end
    flag[1]
end"""


def test_other_threads_run_only_during_a_nogil_call():
    wait = seval(WAIT_FOR_FLAG)
    for f, seconds, expected in ((wait, 1, 0), (nogil(wait), 100, 1)):
        flag = torch.zeros(1)
        f(flag, 0)
        setter = threading.Timer(0.5, flag.fill_, [1])
        setter.start()
        assert f(flag, seconds) == expected
        setter.join()


def test_a_nogil_call_pins_what_another_thread_releases():
    producer, flag = Producer((6,)), torch.zeros(1)
    ref = seval("x -> Ref(keep(x))")(producer)
    with ThreadPoolExecutor(1) as pool:
        wait = nogil(seval(f"(ref, flag, entered) -> (entered(); ({WAIT_FOR_FLAG})(flag, 100))"))
        entered = threading.Event()
        future = pool.submit(wait, ref, flag, entered.set)
        assert entered.wait(100)
        pybridge.release(ref)
        deleted_meanwhile = producer.deleted
        flag.fill_(1)
        assert (deleted_meanwhile, future.result(), producer.deleted) == (0, 1, 1)


def test_nogil_takes_keywords_rules_and_errors():
    assert nogil(seval("(x; by) -> by .* x"))(torch.ones(1), by=3).tolist() == [3]
    with pytest.raises(JuliaError, match="DomainError"):
        nogil(seval("sqrt"))(-1)
    with pytest.raises(JuliaError, match="is a Python object"):
        nogil(print)
    with pytest.raises(TypeError, match="Julia function"):
        nogil("sum")
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    pybridge.JuliaOptimizer([weight], nogil(seval("(x, dx; lr) -> x .-= lr .* dx")), lr=0.5).step()
    assert weight.tolist() == [0.5, 0.5]


def test_threads_that_share_an_objective_each_get_their_own_loss():
    def loss(model, x):
        calls.append(1)
        time.sleep(0.002)
        assert len(calls) == 1
        return model(x).sum() * calls.pop()

    calls = []
    with pybridge.Objective(linear_model(), loss) as objective, ThreadPoolExecutor(4) as pool:
        losses = pool.map(lambda n: objective(torch.full((2,), float(n))), range(20))
        assert list(losses) == [3 * n + 3 for n in range(20)]


def test_passes_that_overlap_on_two_threads_leave_no_weights_frozen():
    inside, leave = [threading.Event() for _ in "ab"], [threading.Event() for _ in "ab"]

    def loss(model, i):
        inside[i].set()
        assert leave[i].wait(100)
        return model.weight.sum()

    models = [linear_model() for _ in "ab"]
    objectives = [pybridge.Objective(model, loss) for model in models]
    with ThreadPoolExecutor(2) as pool:
        futures = []
        for i in (0, 1):
            futures.append(pool.submit(objectives[i], i))
            assert inside[i].wait(100)
        for i in (0, 1):
            leave[i].set()
            futures[i].result()
    for model in models:
        assert seval("w -> sum(w .= 2)")(model.weight) == 4


def test_a_task_waits_until_another_has_left_python():
    def quietly(callback):
        with torch.no_grad():
            callback()

    modes = seval("""(quietly, mode) -> begin
        first = @async quietly(() -> foreach(_ -> yield(), 1:20))
        second = @async mode()
        wait(first)
        fetch(second)
    end""")
    assert modes(quietly, torch.is_grad_enabled) is True


@pytest.mark.parametrize(
    "wait",
    [
        "fetch(@async f(-1))",
        "only(asyncmap(f, [-1]))",
        "take!(Channel(channel -> put!(channel, f(-1))))",
    ],
)
def test_a_callback_may_wait_for_a_task_that_needs_python(wait):
    assert seval(f"(through, f) -> through(() -> {wait})")(lambda f: f(), abs) == 1


def test_tasks_that_outstay_the_wait_still_leave_python_in_order():
    order = seval("""through -> begin
        left = []
        @sync for (i, seconds) in enumerate((0.5, 1.0))
            @async (through(() -> sleep(seconds)); push!(left, i))
        end
        left
    end""")
    assert order(lambda f: f()) == [2, 1]


def test_tasks_that_share_an_objective_get_their_own_gradients():
    loss = seval("(model, x) -> (y = model(x).sum(); sleep(0.2); y)")
    gradients = seval("""obj -> Any[asyncmap(1:3) do n
        obj(Float32[n, 2n])
        Tuple(obj.gradient)
    end...]""")
    with pybridge.Objective(linear_model(), loss) as objective:
        assert gradients(objective) == [(n, 2 * n, 1) for n in (1, 2, 3)]


@pytest.mark.parametrize("host", slow_after_first(PYTHON_HOSTS))
@pytest.mark.parametrize("threads", [1, slow(4)])
def test_ctrl_c_stops_a_julia_computation(host, threads):
    code = """
    import signal, torch, pybridge
    signal.signal(signal.SIGINT, signal.default_int_handler)
    endless = pybridge.seval('''x -> begin
        println("ready")
        while true
            sum(Base.inferencebarrier(x .+ 1))
        end
    end''')
    for f in (endless, pybridge.nogil(endless)) * 2:
        try:
            f(torch.ones(1000))
        except KeyboardInterrupt:
            assert pybridge.seval("sum")(torch.ones(2)) == 2 and not pybridge.stats()["borrowed"]
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    interrupt_when_ready(command, python_host(host) | {"JULIA_NUM_THREADS": threads}, times=4)


def test_a_handler_runs_during_a_computation_and_ends_it_only_by_raising():
    code = """
    import os, signal, sys, torch, pybridge
    flag = torch.zeros(1)
    signal.signal(signal.SIGINT, lambda *_: flag.fill_(1))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    until = pybridge.seval('''(flag, number) -> begin
        ccall(:kill, Cint, (Cint, Cint), getpid(), number)
        while flag[1] == 0
            sum(Base.inferencebarrier(zeros(1000)))
        end
        println("finished")
    end''')
    until(flag, int(signal.SIGINT))
    until(torch.zeros(1), int(signal.SIGTERM))
    """
    assert run_warm(code, status=7, timeout=120).stdout == "finished\n"
