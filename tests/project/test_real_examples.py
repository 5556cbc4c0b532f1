"""The examples and the benchmark on real models and data, at their smallest."""

import re
import sys

import pytest
from children import EXAMPLES, ROOT, final_loss, need_monai, run, run_julia

TEXT = ROOT / "LICENSE"


def from_python(script, *arguments, **options):
    command = [sys.executable, EXAMPLES / f"{script}.py", *arguments]
    return run(command, env={"PYBRIDGE_HOST": "direct"}, **options)


def from_julia(script, *arguments):
    return run_julia(EXAMPLES / f"{script}.jl", *arguments, host="pythoncall")


@pytest.fixture
def language():
    pytest.importorskip("transformers")
    import language

    return language


@pytest.mark.slow
@pytest.mark.usefixtures("language")
@pytest.mark.parametrize("first", ["python", "julia"])
def test_fine_tuning_lowers_the_held_out_loss_and_saves_the_model(first, tmp_path):
    text, out = tmp_path / "my text.txt", tmp_path / "model"
    text.write_text(TEXT.read_text() * 3)
    if first == "python":
        done = from_python("finetune", text, "--steps=3", "--batch=1", f"--out={out}")
    else:
        done = from_julia("finetune", text, 3, out)
    assert final_loss(done) < float(re.search(r"at the start: (.*)", done.stdout)[1]) - 0.05
    assert "3/3" in done.stderr and (out / "model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["python", "julia"])
def test_segmenting_learns_and_draws(first, tmp_path):
    need_monai()
    pytest.importorskip("nilearn")
    picture = tmp_path / "new/brain.png"
    if first == "python":
        done = from_python("segment", "--steps=60", "--size=32", f"--out={picture}")
    else:
        done = from_julia("segment", 60, picture)
    scores = re.search(r"grey (.*), white (.*)", done.stdout).groups()
    assert min(map(float, scores)) > 0.5
    assert "60/60" in done.stderr and picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it_gives_the_same_tokens(language, encoding, tmp_path):
    (tmp_path / "text").write_text(TEXT.read_text(), encoding, newline="\r\n")
    assert language.Text(tmp_path / "text", 64).batch(0).equal(language.Text(TEXT, 64).batch(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot read"), (b"\x80", "UTF-8"), (b"", "has 0 tokens")]
)
def test_an_unfit_text_is_refused(language, content, cause, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        language.Text(tmp_path / "text")


@pytest.mark.slow
@pytest.mark.usefixtures("language")
def test_the_benchmark_trains_a_pretrained_model_to_torchs_losses():
    options = ["--models=resnet50", "--steps=2", "--batch=2", "--tensors=10"]
    printed = run([sys.executable, "-m", "benchmarks.models", *options], cwd=ROOT).stdout
    rows = [line.split(" | ") for line in printed.splitlines() if "ResNet-50" in line]
    assert [row[1] for row in rows] == ["torch", "Objective", "JuliaOptimizer"]
    assert all(float(row[3]) < 1e-4 for row in rows) and "SGD on 10 tensors" in printed
