"""Each benchmark at its smallest size. No timing is asserted."""

import json
import sys

import pytest
from children import ROOT, has_julia_package, need_julia_package, run

from benchmarks.unet import analysis

SMALL_UNET = ["--depth=2", "--width=2", "--steps=2", "--repeats=1"]


def benchmark(name, *options, **settings):
    return run([sys.executable, "-m", f"benchmarks.{name}", *options], cwd=ROOT, **settings)


def unet(folder, *options, **settings):
    done = benchmark("unet", *SMALL_UNET, f"--out={folder}", *options, **settings)
    return done, json.loads((folder / "unet.json").read_text())


@pytest.mark.slow
def test_unet_leaves_out_what_is_not_installed(tmp_path):
    env = {"JULIA_PROJECT": tmp_path}
    done, data = unet(tmp_path, "--sizes=4x8x6", env=env)
    labels = ["PyTorch", "PyTorch, tuned", "pybridge", "pybridge, tuned"]
    assert [row["label"] for row in data["rows"]] == labels
    assert "Left out Lux: the Julia project lacks Lux" in done.stdout
    assert all(row["kept"] > 0 and row["allocated"] > row["kept"] for row in data["rows"])
    assert (tmp_path / "unet.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.ecosystem
@pytest.mark.slow
def test_all_four_ways_reach_the_same_losses(tmp_path):
    for name in ("Lux", "Zygote", "Optimisers", "PythonCall", "DLPack"):
        need_julia_package(name)
    _, data = unet(tmp_path, "--sizes=4x8x6", "--tunings=default")
    assert [row["way"] for row in data["rows"]] == ["torch", "pybridge", "lux", "careless"]
    for row in data["rows"]:
        assert row["losses"] == pytest.approx(data["rows"][0]["losses"], rel=1e-5)


def test_running_out_is_a_result(tmp_path):
    done, data = unet(tmp_path, "--sizes=4", "--ways=torch", "--tunings=default", "--cap=50MiB")
    assert data["rows"][0]["out_of_memory"] and "out of memory" in done.stdout


def test_a_size_that_cannot_be_pooled_is_refused():
    assert "multiple of 4" in benchmark("unet", "--sizes=30", status=2).stderr


def row(side, peak=0, losses=(1.0,), float32=True):
    facts = {"size": [side] * 3, "peak": peak, "losses": losses, "float32": float32}
    return {"label": "way", "out_of_memory": False, **facts}


def test_disagreement_is_noticed():
    assert not analysis.disagreements([row(4), row(4), row(8, losses=[2.0])])
    assert len(analysis.disagreements([row(4), row(4, losses=[1.01]), row(4, float32=False)])) == 2


def test_the_predictions_error_comes_from_a_size_that_was_left_out():
    (exact,) = analysis.predictions([row(side, 5 + 2 * side**3) for side in (2, 4, 8)])
    assert exact["predicted_peak"] == pytest.approx(5 + 2 * 512 * 512 * 128)
    (bent,) = analysis.predictions([row(1, 500), row(2, 8), row(4, 64), row(8, 1024)])
    assert bent["held_out_error"] == pytest.approx(-0.5)
    assert not analysis.predictions([row(2, 8), row(4, 64)])


@pytest.mark.slow
def test_bridge():
    done = benchmark("bridge", "--scale=0.001")
    assert "tiny MLP step" in done.stdout and "mul! on a handle" in done.stdout
    with_peers = has_julia_package("PythonCall") and has_julia_package("DLPack")
    assert (
        ("borrow and release" in done.stdout) == with_peers == ("out exchange" not in done.stderr)
    )


@pytest.mark.slow
def test_curvature():
    pytest.importorskip("transformers")
    done = benchmark("curvature", "--models=mlp", "--rounds=1")
    rows = [line.split(" | ") for line in done.stdout.splitlines()[2:]]
    assert [row[1] for row in rows] == ["Hessian", "Gauss-Newton", "Jacobian"]
    assert ("curvlinops" in done.stdout) != ("Left out curvlinops" in done.stderr)


@pytest.mark.slow
def test_device(device):
    done = benchmark("device", f"--device={device}", "--scale=0.001")
    assert "in_backward" in done.stdout and "tiny MLP" in done.stdout
    assert "72 tensors" in done.stdout
    assert ("blocking copies" in done.stdout) != ("Left out copies" in done.stderr)
    assert ("RAdam" in done.stdout) == has_julia_package("Optimisers")
