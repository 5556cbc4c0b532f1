"""The main job, installed outside the checkout."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from children import EXAMPLES, ROOT, final_loss, run, run_julia


@pytest.fixture(autouse=True)
def no_pythonpath(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def new_environment(folder):
    """A Python that has our dependencies, by a path file, but not pybridge itself."""
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    python = folder / "bin/python"
    packages = run([python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"])
    return python, Path(packages.stdout.strip()) / "dependencies.pth"


def share_dependencies(path_file):
    path_file.write_text(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree as it is now."""
    folder = tmp_path_factory.mktemp("clone")
    for name in ("pybridge", "julia"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run([*git, *arguments], cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_from_an_install(source, clone, tmp_path):
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":  # built from the source distribution
        run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, clone])
        (requirement,) = tmp_path.glob("pybridge_jl-*.whl")
    python, path_file = new_environment(tmp_path / "my env")
    run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement])
    share_dependencies(path_file)
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")

    package = Path(run([python.with_name("pybridge"), "julia-path"]).stdout.strip())
    assert package.is_relative_to(tmp_path / "my env")
    options = ["--steps=20", "--size=8"]
    direct = {"PYBRIDGE_HOST": "direct"}
    from_python = run([python, "train.py", *options], cwd=examples, env=direct)
    env = {"JULIA_LOAD_PATH": f"{package}:@stdlib", "PYBRIDGE_PYTHON": python}
    from_julia = run_julia("train.jl", 20, 8, cwd=examples, env=env)
    assert final_loss(from_python) == pytest.approx(final_loss(from_julia))
    assert final_loss(from_python) < 0.6


def test_pkg_develop_works_without_the_python_half(clone, tmp_path):
    python, path_file = new_environment(tmp_path / "env")
    share_dependencies(path_file)
    # An empty registry, so that Pkg has no reason to fetch one.
    registry = tmp_path / "depot/registries/Empty"
    registry.mkdir(parents=True)
    (registry / "Registry.toml").write_text(
        'name = "Empty"\nuuid = "0b0e6f2c-8d51-4a37-b6c4-5f1d2a9e7c43"\n[packages]\n'
    )
    code = """
    import Pkg
    Pkg.develop(path = ARGS[1])
    using PyBridge
    torch = PyBridge.pyimport("torch")
    println(@scope sum(borrow(lend([1, 2]).add(torch.ones(2)))))
    try Objective(torch.nn.Linear(1, 1), torch.sum) catch err; showerror(stdout, err) end
    """
    env = {
        "JULIA_LOAD_PATH": "@:@stdlib",
        "JULIA_DEPOT_PATH": f"{tmp_path / 'depot'}:",
        "JULIA_PKG_SERVER": "",
        "PYBRIDGE_PYTHON": python,
    }
    done = run_julia(f"--project={tmp_path / 'project'}", "-e", code, clone / "julia", env=env)
    total, advice = done.stdout.splitlines()
    assert total == "5.0"
    assert f"{python} -m pip install {clone}" in advice
