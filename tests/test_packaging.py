"""One version of Python everywhere, and a clear answer where it is missing."""

import shutil
import subprocess
import tomllib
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


def test_a_fit_ends_without_noise(folder, tmp_path):
    tiny = ["--backbone=resnet18", "--no-pretrained", "--set=image_size=32"]
    done = run_command("fit", folder, "--model=ridge", *tiny, "--out", tmp_path / "run")
    assert done.returncode == 0
    assert "leaked" not in done.stderr
