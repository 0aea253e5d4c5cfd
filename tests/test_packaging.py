"""One version of Python everywhere, and a clear answer where it is missing."""

import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from configparser import ConfigParser
from importlib.metadata import version
from pathlib import Path

from conftest import run_command
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PYTHON = (ROOT / ".python-version").read_text().strip()


def test_every_tool_takes_the_python_that_the_file_names():
    project, (major, minor) = tomllib.loads((ROOT / "pyproject.toml").read_text()), PYTHON.split(".")
    assert project["project"]["requires-python"] == f">={PYTHON},<{major}.{int(minor) + 1}"
    assert project["tool"]["ruff"]["target-version"] == f"py{major}{minor}"
    assert project["tool"]["mypy"]["python_version"] == PYTHON
    assert f"Python {PYTHON}" in (ROOT / "README.md").read_text()


def test_the_libraries_under_test_meet_the_stated_bounds():
    (settings := ConfigParser()).read(ROOT / "settings.ini")
    for requirement in map(Requirement, settings["DEFAULT"]["requirements"].split()):
        assert requirement.specifier
        assert version(requirement.name) in requirement.specifier


def test_make_says_which_python_to_install(tmp_path):
    for name in ("Makefile", "settings.ini", "setup.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    made = subprocess.run(["make", "demo", "VENV=.venv"], cwd=tmp_path, capture_output=True, text=True)
    assert made.returncode
    assert "Install Python 3.99" in made.stderr
    assert not (tmp_path / ".venv").exists()


def test_the_sdist_builds_a_whole_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "neural_encoding", source / "neural_encoding", ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(file, source)
    package = {file.relative_to(source).as_posix() for file in source.glob("neural_encoding/**") if file.is_file()}
    built = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=source, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stdout + built.stderr
    with tarfile.open(*source.glob("dist/*.tar.gz")) as sdist, zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        assert {"settings.ini", "LICENSE", "README.md"} <= {name.partition("/")[2] for name in sdist.getnames()}
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == package


def test_messages_and_bars_leave_multiprocessing_alone():
    program = """
import multiprocessing, psutil
from neural_encoding.progress import say, track
say("a message"), list(track([1], "a bar"))
assert not psutil.Process().children()
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_names_that_the_output_cannot_encode_stop_nothing(tmp_path):
    (tmp_path / "study.toml").write_text('datasets = ["視覚.h5"]\nmodels = ["ridge"]', encoding="utf-8")
    done = run_command("study", tmp_path / "study.toml", "--out", tmp_path, "--dry-run", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0, done.stderr
    assert "1 no data" in done.stdout


def test_a_fit_ends_without_noise(folder, tmp_path):
    tiny = ["--backbone=resnet18", "--no-pretrained", "--set=image_size=32"]
    done = run_command("fit", folder, "--model=ridge", *tiny, "--out", tmp_path / "run")
    assert done.returncode == 0
    assert "leaked" not in done.stderr
