"""The magics, in a real Jupyter kernel."""

import re
import sys
import time

import pytest
from children import python_host
from jupyter_client.manager import KernelManager

MODEL = "torch.nn.Linear(2048, 2048, bias=False)"  # 16 MiB


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, *, status="ok", interrupt_on=None):
        """Run a cell, and return all that it shows."""
        shown = []

        def collect(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *content.get("data", {}).values()])
            shown.extend(content.get("traceback", ()))
            if interrupt_on and interrupt_on in content.get("text", ""):
                time.sleep(0.2)
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=collect, timeout=300, stop_on_error=False
        )
        assert reply["content"]["status"] == status, "".join(shown)
        return "".join(shown)

    def in_use(self):
        return int(self.run("print(pybridge.report().devices[0].in_use)"))


@pytest.fixture
def notebook(request, tmp_path, monkeypatch):
    for name, value in python_host(getattr(request, "param", "direct")).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(timeout=120)
        opened = Notebook(manager, client)
        opened.run("import time, psutil, torch, pybridge\n%load_ext pybridge")
        yield opened
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    "ending", ["raise ValueError", "print('waiting', flush=True); time.sleep(200)"]
)
@pytest.mark.no_julia
def test_a_failed_or_interrupted_cell_is_named_and_freed_in_one_step(notebook, ending):
    cell = f"def train():\n    model = {MODEL}\n    {ending}\ntrain()"
    notebook.run(cell, status="error", interrupt_on="waiting")
    shown = notebook.run("%memreport")
    assert "sys.last_traceback" in shown and "16.0 MiB" in shown and "<table>" in shown
    cure = notebook.run("print(pybridge.report().holders[0].cure)")
    assert cure == "run %reclaim; then call reclaim()\n"
    assert "Dropped the stored traceback; freed 1" in notebook.run("%reclaim")
    assert notebook.in_use() == 0


@pytest.mark.no_julia
def test_reclaim_drops_history_and_no_user_variable(notebook):
    notebook.run("torch.ones(1000)")
    notebook.run("'text'")
    notebook.run("mine = torch.ones(10); mine")
    notebook.run("_ = torch.ones(5)")
    assert "Out[2]" in notebook.run("%memreport")
    assert "Dropped Out[2], Out[4];" in notebook.run("%reclaim")
    assert notebook.run("print(len(mine), len(_), Out[3])") == "10 5 text\n"
    assert notebook.in_use() == 60


@pytest.mark.parametrize(
    "output",
    ["torch.ones(2**22)", "torch.ones(2**22).numpy()[:1]", "pybridge.seval('Ref(ones(2^21))')"],
)
def test_reclaim_frees_what_the_report_charges_to_the_history_and_says_so(notebook, output):
    notebook.run("pybridge.seval('1'); pybridge.report(); pybridge.reclaim();")
    notebook.run(output)
    row = "row = pybridge.report().holders[0]; print(row.name, row.nbytes, row.cure, sep='|')"
    name, nbytes, cure = notebook.run(row).split("|")
    assert (name, int(nbytes)) == ("Out[3]", 2**24) and cure.startswith("run %reclaim; then call")
    notebook.run("pybridge.reclaim();")

    def freed_mib(dropped):
        said = re.match(rf"Dropped {dropped}; freed ([\d.]+) (\w+)", notebook.run("%reclaim"))
        return float(said[1]) / {"B": 2**20, "KiB": 2**10, "MiB": 1}[said[2]]

    # Its search of Julia leaves some garbage there each time, which it frees too.
    assert freed_mib(r"Out\[3\]") - freed_mib("nothing") == pytest.approx(16, abs=1)
    assert notebook.in_use() < 2**20


@pytest.mark.slow
@pytest.mark.no_julia
def test_a_training_cell_run_20_times_leaves_memory_flat(notebook):
    cell = f"""
    model = {MODEL}
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, 2048)).sum().backward()
    optimizer.step()
    model
    """
    sizes = []
    for _ in range(20):
        notebook.run(cell)
        notebook.run("%reclaim")
        sizes.append(int(notebook.run("print(psutil.Process().memory_info().rss)")))
    assert max(sizes[1:]) - sizes[1] < 8 * 2**20


@pytest.mark.no_julia
def test_isolated_takes_a_function_from_a_cell(notebook):
    notebook.run("scale = 3\ndef work(n):\n    return torch.ones(n).sum() * scale")
    assert notebook.run("print(pybridge.isolated(work, 2))") == "tensor(6.)\n"


def test_julias_output_shows_in_its_cell_and_the_stop_button_stops_julia(notebook):
    threaded = 'Threads.@threads for _ in 1:1000; println("x"^99); end; @warn "careful"'
    shown = notebook.run(f"pybridge.seval({threaded!r})")
    assert shown.count("x" * 99 + "\n") == 1000 and "careful" in shown
    endless = 'println(1); println("waiting"); while true; global x = zeros(1000); end'
    shown = notebook.run(f"pybridge.seval({endless!r})", status="error", interrupt_on="waiting")
    assert "KeyboardInterrupt" in shown
    assert notebook.run("pybridge.seval('print(1 + 1)')") == "2"


def test_a_julia_cell_has_output_a_value_errors_and_a_stop_button(notebook):
    run = notebook.run
    assert run("print(pybridge._gate.is_connected())") == "False\n"
    assert (
        run('%%julia\ntotal = 0\nfor i in 1:3\n    total += i\nend\nprintln("a")\ntotal') == "a\n6"
    )
    assert run("%%julia\ntotal + 1;  # quiet") == ""
    assert run('%%julia\n"#;" # loud;') == "'#;'"
    assert run('total = 9\nx = %julia "$total {total}"\nprint(x)') == "6 {total}\n"
    definitions = """%%julia
    using LinearAlgebra
    "Documented."
    struct Point; x::Int; end
    const h = borrow(PyBridge.pyimport("torch").ones(4))
    module Inner; y = 2; end
    for _ in 1:1; println(Point(1).x); end
    """
    assert run(definitions) == "1\n"
    assert run("%julia norm(h) + Inner.y") == "4.0"
    shown = run("%%julia\n1\nsqrt(-1)", status="error")
    assert "DomainError" in shown and "cell:2" in shown
    assert "ParseError" in run("%%julia\nf(", status="error")
    assert "pybridge add Absent" in run("%julia using Absent", status="error")
    endless = '%%julia\nprintln("waiting"); while true; x = zeros(1000); end'
    assert "KeyboardInterrupt" in run(endless, status="error", interrupt_on="waiting")

    run("t = same = torch.ones(2, requires_grad=True); n = 1; m = 5")
    run("%%julia t n <m >made\nt .*= 3; n += m; m = 0; made = sum(t);")
    assert run("print(t is same, t.tolist(), n, m, made)") == "True [3.0, 3.0] 6 5 6.0\n"
    assert run("%julia sum(t)") == "6.0"
    run("%%julia <nowhere\nn = 0", status="error")
    assert "'1+1' is not a variable" in run("%%julia 1+1\nn = 0", status="error")
    assert run("%julia n") == "6"


@pytest.mark.slow
@pytest.mark.parametrize("notebook", ["juliacall"], indirect=True)
def test_juliacalls_magic_wins_once_it_is_loaded(notebook):
    owner = "print(get_ipython().find_cell_magic('julia').__module__)"
    assert notebook.run("%julia 1 + 1").endswith("2")
    assert notebook.run(owner) == "pybridge._cells\n"
    notebook.run("%load_ext juliacall")
    assert notebook.run(owner) == "juliacall.ipython\n"
    notebook.run("%reload_ext pybridge")
    assert notebook.run(owner) == "juliacall.ipython\n"
