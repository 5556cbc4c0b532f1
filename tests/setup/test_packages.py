"""`pybridge add`, `remove` and `status`, against a registry and git repositories made here."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import tomllib
import uuid
from pathlib import Path

import psutil
import pytest
from children import ROOT, in_parallel, own_depot, python_host, run, slow

import pybridge
from pybridge import SetupError
from pybridge._hosts import project
from pybridge._setup import packages, revisions

BRIDGE = 'PyBridge = "33142a18-f7be-42d7-90d4-ebff7fea96d1"'


def identity(name):
    return f'name = "{name}"\nuuid = "{uuid.uuid5(uuid.NAMESPACE_OID, name)}"\n'


def write_package(folder, name, version="1.0.0", body="", deps=""):
    (folder / "src").mkdir(parents=True, exist_ok=True)
    (folder / "Project.toml").write_text(f'{identity(name)}version = "{version}"\n[deps]\n{deps}')
    (folder / f"src/{name}.jl").write_text(f'module {name}\nversion = "{version}"\n{body}\nend')
    return folder


def commit(folder, tag):
    """Returns the hash of the tree."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ("init", "add .", "commit --no-gpg-sign -m Release", f"tag --no-sign {tag}"):
        run([*git, *arguments.split()], cwd=folder)
    return run([*git, "rev-parse", "HEAD^{tree}"], cwd=folder).stdout.strip()


def write_registry(folder, sources, versions):
    index = identity("Local") + "[packages]\n"
    for name, numbers in versions.items():
        source, entry = sources / name, folder / name
        entry.mkdir(parents=True)
        (entry / "Package.toml").write_text(f'{identity(name)}repo = "{source.as_uri()}"')
        trees = {n: commit(write_package(source, name, n), f"v{n}") for n in numbers}
        lines = (f'["{number}"]\ngit-tree-sha1 = "{tree}"\n' for number, tree in trees.items())
        (entry / "Versions.toml").write_text("".join(lines))
        index += f'{uuid.uuid5(uuid.NAMESPACE_OID, name)} = {{name = "{name}", path = "{name}"}}\n'
    (folder / "Registry.toml").write_text(index)


class Environment:
    """A virtual environment that sees this one's packages, and a depot with a registry."""

    def __init__(self, folder):
        prefix = folder / "my env"
        run([sys.executable, "-m", "venv", "--without-pip", prefix])
        self.python, self.project = prefix / "bin/python", prefix / "share/pybridge-jl/project"
        self.env = own_depot(folder / "depot") | {
            "PYTHONPATH": f"{ROOT}{os.pathsep}{sysconfig.get_path('purelib')}",
            "PYBRIDGE_HOST": "direct",
            "JULIA_PKG_SERVER": "",
            **dict.fromkeys(("JULIA_PROJECT", "JULIA_PKG_OFFLINE", "PYBRIDGE_PYTHON")),
        }
        versions = {"Alpha": ["1.0.0", "1.1.0"], "Beta": ["0.1.0"], "Gamma": ["2.0.0"]}
        write_registry(folder / "depot/registries/Local", folder / "sources", versions)

    def pybridge(self, *arguments, env=None, **options):
        return run(
            [self.python, "-m", "pybridge", *arguments], env=self.env | (env or {}), **options
        )

    def run(self, code, env=None, **options):
        return run([self.python, "-c", code], env=self.env | (env or {}), **options)

    def listed(self):
        return [line.strip() for line in self.pybridge("status").stdout.splitlines()[1:]]

    def files(self):
        return {path: path.read_bytes() for path in self.project.iterdir()}


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


SESSION = """
import subprocess, sys, pybridge
try:
    pybridge.seval("using Alpha")
except pybridge.JuliaError as error:
    assert "run `pybridge add Alpha`" in str(error), error
    subprocess.run([sys.executable, "-m", "pybridge", "add", *sys.argv[1:]], check=True)
    print(pybridge.seval("using Alpha, Remote, Near; Alpha.version, Remote.version, Near.two()"))
"""


def test_a_name_a_url_and_a_folder_load_in_the_session_that_missed_them(environment, tmp_path):
    remote = tmp_path / "remote"
    for version in ("0.2.0", "0.3.0"):
        commit(write_package(remote, "Remote", version), f"v{version}")
    body = 'using PyBridge\ntwo() = PyBridge.pyimport("math").sqrt(4)'
    near = write_package(tmp_path / "a b'c $(exit(9)) #é", "Near", body=body, deps=BRIDGE)
    wanted = ["Alpha@1.0", f"{remote.as_uri()}#v0.2.0", f"./{near.name}"]
    done = run([environment.python, "-c", SESSION, *wanted], env=environment.env, cwd=tmp_path)
    assert done.stdout.endswith("('1.0.0', '0.2.0', 2.0)\n")
    assert environment.listed() == [
        "Alpha 1.0.0",
        f"Near 1.0.0 {near}",
        f"Remote 0.2.0 {wanted[1]}",
    ]

    before = environment.files()
    error = environment.pybridge("add", "Beta", "Absent", status=1).stderr
    assert "Absent" in error and "as it was" in error and "Stacktrace" not in error
    assert environment.files() == before

    usage = (tmp_path / "depot/logs/manifest_usage.toml").read_text()
    assert str(environment.project / "Manifest.toml") in usage  # or Pkg.gc would take Alpha

    environment.pybridge("remove", "Near", "Remote.jl")
    assert environment.listed() == ["Alpha 1.0.0"]
    assert b"PyBridge" not in b"".join(environment.files().values())
    assert not list(environment.project.parent.glob("revision-*"))


@pytest.mark.parametrize("host", [slow("direct"), slow("juliacall")])
def test_which_project_is_used(environment, tmp_path, host):
    env = python_host(host)
    environment.pybridge("add", "Alpha", env=env)
    version = pybridge.seval('"v$(VERSION.major).$(VERSION.minor)"')
    write_package(tmp_path / "depot/environments" / version, "Default")
    code = """if True:
        import pybridge
        code = "using Alpha, Default; Alpha.version"
        print(pybridge.seval(code), pybridge.isolated(pybridge.seval, code))
        print(pybridge.seval("dirname(Base.active_project())"))
    """
    versions, active = environment.run(code, env).stdout.splitlines()
    assert versions == "1.1.0 1.1.0"
    assert active == str(env.get("PYTHON_JULIACALL_PROJECT", environment.project))

    env["JULIA_PROJECT"] = own = write_package(tmp_path / "own", "Own")
    code = "import pybridge; print(pybridge.seval('using Own; 1')); pybridge.seval('using Alpha')"
    done = environment.run(code, env, status=1)
    assert done.stdout == "1\n" and f"JULIA_PROJECT is {own}. Add Alpha" in done.stderr
    assert f"seval uses {own}" in environment.pybridge("status", env=env).stdout


@pytest.mark.slow
def test_a_broken_interrupted_or_killed_add_changes_nothing(environment, tmp_path):
    in_parallel(lambda name: environment.pybridge("add", name), ["Alpha@1.0.0", "Beta"])
    assert environment.listed() == ["Alpha 1.0.0", "Beta 0.1.0"]
    before = environment.files()

    broken = write_package(tmp_path / "broken", "Broken", body='error("does not load")')
    done = environment.pybridge("add", "Alpha@1.1", broken, status=1)
    assert "does not load" in done.stdout + done.stderr and environment.files() == before

    # It stops in its precompilation, when Pkg has written both of its files.
    body = 'touch(joinpath(@__DIR__, "reached")); sleep(600)'
    env = {k: str(v) for k, v in (os.environ | environment.env).items() if v is not None}
    command = [environment.python, "-m", "pybridge", "add", "Alpha@1.1"]
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        stuck = write_package(tmp_path / number.name, number.name, body=body)
        # A child would inherit the ignored SIGINT with which a background job starts.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        child = subprocess.Popen([*command, stuck], env=env, stdin=subprocess.DEVNULL)
        signal.signal(signal.SIGINT, handler)
        while not (stuck / "src/reached").exists():
            assert child.poll() is None
            time.sleep(0.1)
        family = psutil.Process(child.pid).children(recursive=True)
        child.send_signal(number)
        try:
            assert child.wait(60) == status and environment.files() == before
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    environment.pybridge("add", "Gamma")
    assert environment.listed() == ["Alpha 1.0.0", "Beta 0.1.0", "Gamma 2.0.0"]
    assert not list(environment.project.parent.glob("revision-*"))


@pytest.mark.slow
def test_the_project_that_97c4325_stored_keeps_its_versions(environment):
    environment.project.mkdir(parents=True)
    for name in ("Project.toml", "Manifest.toml"):
        shutil.copy(ROOT / f"tests/data/added-{name.lower()}", environment.project / name)
    assert environment.listed() == ["Alpha 1.0.0"]
    environment.pybridge("add", "Beta")
    code = "import pybridge; print(pybridge.seval('using Alpha, Beta; Alpha.version'))"
    assert environment.run(code).stdout == "1.0.0\n"


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    return tmp_path


@pytest.mark.no_julia
@pytest.mark.parametrize(
    "text", ["", "Foo@", "Foo@one", "Foo; exit()", "./absent", "--eval=1", "#"]
)
def test_what_is_no_package_is_refused_before_julia_starts(prefix, text):
    with pytest.raises(SetupError, match=r"is not a package\. Give Name"):
        packages.add(["Alpha", text], "")
    assert not list(prefix.iterdir())


@pytest.mark.no_julia
def test_other_refusals(prefix):
    with pytest.raises(SetupError, match="Alpha cannot be removed, since the project has no pack"):
        packages.remove(["Alpha"])
    with pytest.raises(SetupError, match="comes with pybridge"):
        packages.add(["PyBridge"], "")
    with pytest.raises(SetupError, match="--subdir goes with a git URL"):
        packages.add(["Alpha"], "lib")
    (prefix / "share").write_text("a file")
    refusal = pytest.raises(SetupError, match="that you can write to")
    with refusal, revisions.revised(project.project_folder()):
        pass


@pytest.mark.no_julia
@pytest.mark.parametrize("renames", range(5))
def test_the_two_files_agree_wherever_a_change_stops(prefix, monkeypatch, renames):
    folder = project.project_folder()
    folder.mkdir(parents=True)
    names = ("Project.toml", "Manifest.toml", "LocalPreferences.toml")
    for name in names:
        (folder / name).write_text("n = 0\n")
    replace, left = Path.replace, iter(range(renames))

    def stopping(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return replace(*paths)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Path, "replace", stopping)
        with revisions.revised(folder) as draft:
            for name in names[:2]:
                (draft / name).write_text("n = 1\n")
    expected = min(renames, 1)
    for file in (folder / "Project.toml", revisions.manifest_of(folder)):
        assert tomllib.loads(file.read_text())["n"] == expected
    with revisions.revised(folder):
        pass
    texts = [(folder / name).read_text() for name in names]
    assert texts == [f"n = {expected}\n", f"n = {expected}\n", "n = 0\n"]


@pytest.mark.slow
def test_a_repositorys_subfolder_and_pkg_itself_add_to_the_project(environment, tmp_path):
    write_package(tmp_path / "many/lib/Part", "Part")
    commit(tmp_path / "many", "v1")
    run(["git", "clone", "--bare", tmp_path / "many", tmp_path / "the bare.git"])
    environment.pybridge("add", tmp_path / "the bare.git", "--subdir", "lib/Part")
    environment.run("import pybridge; pybridge.seval('import Pkg, Part; Pkg.add(\"Beta\"); 0')")
    assert [line.split()[:2] for line in environment.listed()] == [
        ["Beta", "0.1.0"],
        ["Part", "1.0.0"],
    ]


@pytest.mark.no_julia
def test_a_python_outside_any_environment_keeps_its_project_in_the_home(prefix, monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", sys.prefix)
    monkeypatch.setenv("PYBRIDGE_HOME", str(prefix / "home"))
    assert project.project_folder().is_relative_to(prefix / "home")
    (prefix / "conda-meta").mkdir()
    assert project.project_folder() == prefix / "share/pybridge-jl/project"


def test_an_included_file_names_the_command(tmp_path, monkeypatch):
    monkeypatch.delenv("JULIA_PROJECT", raising=False)
    (tmp_path / "script.jl").write_text("module Mine\nimport Absent: f\nend")
    with pytest.raises(pybridge.JuliaError, match="run `pybridge add Absent`"):
        pybridge.include(tmp_path / "script.jl")
