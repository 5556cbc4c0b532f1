"""The `pybridge` command."""

import os
import sys
from pathlib import Path

import pytest
from children import ROOT, project_with, python_host, run, run_python

from pybridge._hosts.locate import find_julia
from pybridge._hosts.project import project_folder
from pybridge._setup import doctor


@pytest.fixture
def bare(tmp_path):
    """The environment of a machine with no Julia, no conda and no network."""
    (tmp_path / "bin").mkdir()
    return {
        "PATH": tmp_path / "bin",
        "PYBRIDGE_HOME": tmp_path / "home",
        "PYBRIDGE_JULIA": None,
        "PYTHON_JULIAPKG_OFFLINE": "yes",
        "PYTHON_JULIAPKG_EXE": None,
        "PYTHON_JULIAPKG_PROJECT": tmp_path / "juliacall",
    }


def pybridge_command(*arguments, **options):
    return run([sys.executable, "-m", "pybridge", *arguments], **options)


def install_conda(bare, body):
    """A stand-in for the package manager, so that the tests download nothing."""
    conda = bare["PATH"] / "conda"
    conda.write_text(f'#!/bin/sh\necho "$@" >> "{conda}.log"\n{body}\n')
    conda.chmod(0o755)
    return Path(f"{conda}.log")


def test_julia_path():
    assert Path(pybridge_command("julia-path").stdout.strip()) == ROOT / "julia"


def test_a_julia_on_path_is_used_and_remembered(bare):
    log = install_conda(bare, "exit 1")
    link = bare["PATH"] / "julia"
    link.symlink_to(find_julia().executable)
    assert "ready" in pybridge_command("setup", env=bare).stdout
    link.unlink()
    assert run_python("import pybridge; print(pybridge.seval('2'))", env=bare).stdout == "2\n"
    assert not log.exists()


@pytest.mark.slow
def test_conda_installs_once(bare):
    link = f'/bin/mkdir -p "$4/bin"; /bin/ln -s "{find_julia().executable}" "$4/bin/julia"'
    log = install_conda(bare, link)
    assert "installing Julia from conda-forge" in pybridge_command("setup", env=bare).stdout
    assert "installing" not in pybridge_command("setup", env=bare).stdout
    (line,) = log.read_text().splitlines()
    assert line.endswith("--override-channels --channel conda-forge julia>=1.10.4,<1.13")


def test_when_nothing_can_install_julia_it_says_what_to_do(bare):
    install_conda(bare, "exit 1")
    done = pybridge_command("setup", env=bare, status=1)
    assert "conda could not install Julia" in done.stdout
    assert "downloading Julia with juliapkg" in done.stdout
    assert "julialang.org/install" in done.stderr and "Traceback" not in done.stderr


def test_a_wrong_explicit_choice_is_not_replaced(bare):
    log = install_conda(bare, "exit 1")
    done = pybridge_command("setup", env=bare | {"PYBRIDGE_JULIA": "nowhere"}, status=1)
    assert "Point PYBRIDGE_JULIA" in done.stderr
    assert not log.exists()


def test_a_home_that_cannot_be_written(bare):
    bare["PYBRIDGE_HOME"].write_text("a file")
    assert "Set PYBRIDGE_HOME" in pybridge_command("setup", env=bare, status=1).stderr


@pytest.mark.slow
def test_juliacall_without_a_registry_says_so_and_leaves_the_direct_host(bare):
    env = bare | {"PYBRIDGE_JULIA": find_julia().executable}
    assert "package registry" in pybridge_command("setup", "--juliacall", env=env, status=1).stderr
    code = "import sys, pybridge; print(pybridge.seval('2'), 'juliacall' in sys.modules)"
    assert run_python(code, env=env | {"PYBRIDGE_HOST": None}).stdout == "2 False\n"


@pytest.mark.slow
def test_juliacall_with_a_project_of_its_own(bare):
    env = bare | python_host("juliacall") | {"PYBRIDGE_JULIA": find_julia().executable}
    assert "(juliacall host)" in pybridge_command("setup", "--juliacall", env=env).stdout


def test_doctor_on_a_working_machine():
    output = pybridge_command("doctor", env={"PYBRIDGE_HOST": "direct"}).stdout
    assert "direct, because PYBRIDGE_HOST says so" in output
    assert f"{project_folder()} has " in output
    assert find_julia().version in output and "came back" in output and "FAULT" not in output


def test_doctor_names_each_fault(bare):
    output = pybridge_command("doctor", env=bare | {"PYBRIDGE_BUDGET": "big"}, status=1).stdout
    assert "FAULT Julia       found no Julia" in output
    assert "FAULT settings    PYBRIDGE_BUDGET cannot be 'big'" in output


@pytest.mark.no_julia
def test_doctor_names_a_cuda_library_that_is_loaded_from_two_places(tmp_path):
    (tmp_path / "link").symlink_to("/wheel")
    paths = [
        *("/wheel/libcublasLt.so.12", "/artifact/libcublasLt.so.12.9.1.4"),
        *("/wheel/libcudart.so.12", "/artifact/libcudart.so.13"),  # two names
        *("/wheel/libcufft.so.11", f"{tmp_path}/link/libcufft.so.11"),  # one file
        *("/wheel/libcurl.so.4", "/artifact/libcurl.so.4"),
    ]
    assert doctor._loaded_twice(paths) == ["libcublasLt.so.12 in /artifact and /wheel"]


@pytest.mark.slow
def test_doctor_sees_the_libraries_of_both_languages(monkeypatch, tmp_path):
    (tmp_path / "Broken.jl").write_text('__precompile__(false)\nerror("no such symbol")')
    monkeypatch.setenv("JULIA_LOAD_PATH", f"{tmp_path}{os.pathsep}")
    monkeypatch.setenv("PYBRIDGE_HOST", "direct")
    loaded = " ".join(doctor._libraries_beside_torch("SuiteSparse_jll"))
    assert "torch_cpu" in loaded and "libcholmod" in loaded
    assert doctor._libraries_beside_torch("Absent") == []
    with pytest.raises(doctor._Caution, match=r"(?s)does not load beside torch.*no such symbol"):
        doctor._libraries_beside_torch("Broken")


@pytest.mark.gpu
def test_doctor_loads_cuda_jl_beside_torch():
    output = pybridge_command("doctor", env=project_with("CUDA")).stdout
    assert "no library is loaded twice" in output or "each load their own copy" in output
