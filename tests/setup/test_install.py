"""The main job, installed outside the checkout."""

import os
import re
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from children import (
    EXAMPLES,
    ROOT,
    UNOPTIMISED,
    copy_julia_package,
    empty_registry,
    final_loss,
    in_parallel,
    own_depot,
    run,
    run_julia,
    run_python,
    slow,
)

from pybridge._hosts.locate import find_julia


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
    copy_julia_package(folder / "julia")
    files = "pybridge _pybridge_pytest.py pyproject.toml README.md LICENSE .gitignore"
    for name in files.split():
        shutil.copy(ROOT / name, folder, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run([*git, *arguments], cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", slow("git")])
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
    assert {path.name for path in package.iterdir()} == {
        *("LICENSE", "Project.toml", "bootstrap.jl", "ext", "src")
    }
    options = ["--steps=20", "--size=8"]
    depot = own_depot(tmp_path / "depot")
    direct = depot | {"PYBRIDGE_HOST": "direct"}
    from_python = run([python, "train.py", *options], cwd=examples, env=direct)
    env = depot | {"JULIA_LOAD_PATH": f"{package}:@stdlib", "PYBRIDGE_PYTHON": python}
    from_julia = run_julia(UNOPTIMISED, "train.jl", 20, 8, cwd=examples, env=env)
    assert final_loss(from_python) == pytest.approx(final_loss(from_julia))
    assert final_loss(from_python) < 0.6


@pytest.mark.slow
def test_pkg_add_of_the_subdirectory_is_enough_and_installs_nothing_in_python(clone, tmp_path):
    python, path_file = new_environment(tmp_path / "env")
    empty_registry(tmp_path / "depot")
    code = """
    import Pkg
    Pkg.add(url = ARGS[1], subdir = "julia")
    using PyBridge
    try PyBridge.pyimport("torch") catch err; showerror(stdout, err) end
    try PyBridge.reclaim() catch err; showerror(stdout, err) end
    """
    env = {
        "JULIA_LOAD_PATH": "@:@stdlib",
        "JULIA_DEPOT_PATH": f"{tmp_path / 'depot'}:",
        "JULIA_PROJECT": tmp_path / "project",
        "JULIA_PKG_SERVER": "",
        "JULIA_PKG_OFFLINE": None,
        "PYBRIDGE_PYTHON": python,
    }
    advice = run_julia("-e", code, clone.as_uri(), env=env, cwd=tmp_path).stdout
    assert f"The Python in use is {python}. Set PYBRIDGE_PYTHON" in advice
    assert f"{python} -m pip install cloudpickle numpy psutil rich" in advice

    share_dependencies(path_file)
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")
    assert final_loss(run_julia(UNOPTIMISED, "train.jl", 20, 8, cwd=examples, env=env)) < 0.6
    assert list(path_file.parent.iterdir()) == [path_file]


def read_toml(name):
    return tomllib.loads((ROOT / name).read_text())


@pytest.mark.no_julia
def test_condapkg_brings_what_the_python_half_needs_and_nothing_of_ours_by_name():
    ours, conda = read_toml("pyproject.toml")["project"], read_toml("julia/CondaPkg.toml")
    assert conda["deps"] == {"python": ours["requires-python"]}
    assert [name + bound for name, bound in conda["pip"]["deps"].items()] == ours["dependencies"]
    assert not any("pybridge" in name for name in conda["pip"]["deps"])


@pytest.mark.no_julia
def test_the_julia_package_meets_the_rules_of_the_general_registry():
    assert (ROOT / "julia/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    project = read_toml("julia/Project.toml")
    assert re.fullmatch(r"[A-Z]\w{4,}", project["name"]) and "julia" not in project["name"].lower()
    assert re.fullmatch(r"\d+\.\d+\.\d+", project["version"])
    assert (ROOT / f"julia/src/{project['name']}.jl").is_file()
    needed = {"julia", *project["deps"], *project["weakdeps"], *project["extras"]}
    assert needed == set(project["compat"])
    bounded = r"[~^=]?\d+(\.\d+)*( - \d+(\.\d+)*)?"
    for name, bounds in project["compat"].items():
        for bound in bounds.split(", "):
            assert re.fullmatch(bounded, bound) and bound != "0", name


FIRST_CALL = """
import sys, numpy, pybridge
assert pybridge.__file__.startswith(sys.argv[1])
assert pybridge.seval("pkgdir(PyBridge)").startswith(sys.argv[1])
print(pybridge.seval("sum")(numpy.ones(3)))
"""


def copy_install(clone, folder):
    shutil.copytree(clone / "pybridge", folder / "pybridge")
    shutil.copytree(clone / "julia", folder / "pybridge/julia", ignore=lambda *_: ["pysrc"])
    return folder


@pytest.mark.slow
def test_odd_characters_in_the_install_the_depot_and_an_included_path(clone, tmp_path):
    odd = "a b'c\"d $(exit(9)) $HOME é日本"
    site = copy_install(clone, tmp_path / f"site {odd}")
    depot, script = tmp_path / f"depot {odd}", tmp_path / f"script {odd}.jl"
    script.write_text("@__FILE__")
    code = FIRST_CALL + "assert pybridge.include(sys.argv[2]) == sys.argv[2]"
    env = {"PYTHONPATH": site, "JULIA_DEPOT_PATH": f"{depot}:", "JULIA_PROJECT": None}
    assert run_python(code, site, script, env=env, cwd=tmp_path).stdout == "3.0\n"
    assert list(depot.glob("compiled/*/PyBridge/*.ji"))

    code = "using PyBridge; print(PyBridge.reclaim().freed_bytes >= 0, sum(borrow(lend([1, 2]))))"
    env["JULIA_LOAD_PATH"] = f"{site / 'pybridge/julia'}:@stdlib"
    assert run_julia("-e", code, env=env, cwd=tmp_path).stdout == "true3"


def unprivileged_and_offline():
    """The start of a command line that runs the rest with no network, and not as root."""
    prefix = ["unshare", "--net"]
    if os.getuid() == 0:
        # It may still read, since Python and Julia may lie in root's home.
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        nobody = ["--reuid=65534", "--regid=65534", "--clear-groups"]
        prefix += ["setpriv", *nobody, "--securebits=+no_setuid_fixup", *reading]
    else:
        prefix += ["--map-current-user"]
    if not shutil.which("unshare") or run([*prefix, "true"], status=None).returncode:
        pytest.skip("this system does not let unshare and setpriv drop the network and root")
    return prefix


@pytest.mark.parametrize(("processes", "has_home"), [(8, True), (1, False)])
@pytest.mark.slow
def test_many_start_at_once_from_a_read_only_install(clone, tmp_path, processes, has_home):
    site, home = copy_install(clone, tmp_path / "site"), tmp_path / "home"
    if processes > 1:  # they race for the whole of a real precompilation
        shutil.copy(ROOT / "julia/src/precompile.jl", site / "pybridge/julia/src")
    for path in (site, *site.rglob("*")):
        path.chmod(0o555)
    home.mkdir()
    home.chmod(0o777 if has_home else 0o555)
    code = "import os; assert os.getuid() and not os.access(os.environ['PYTHONPATH'], os.W_OK)"
    command = [*unprivileged_and_offline(), sys.executable, "-c", code + FIRST_CALL, site]
    env = dict.fromkeys(("JULIA_PROJECT", "JULIA_DEPOT_PATH", "PYBRIDGE_HOST"))
    env |= {"HOME": home, "PYTHONPATH": site, "PYBRIDGE_JULIA": find_julia().executable}
    printed = in_parallel(lambda _: run(command, env=env, cwd=home).stdout, range(processes), 8)
    assert printed == ["3.0\n"] * processes
