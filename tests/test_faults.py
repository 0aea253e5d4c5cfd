"""A full disk, a read-only folder, a damaged or shared cache, too little memory: recovery or a clear error.

A killed fit and a diverging loss are in test_cli.py; stale cache entries, in the notebook on the feature cache.
"""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import COMMAND, TINY, TINY_OPTIONS, contents, run_command
from PIL import Image

import neural_encoding as ne
from neural_encoding.files import atomic_path
from neural_encoding.models.run_folder import RunFolder, claim
from neural_encoding.nets.extraction import Extractor
from neural_encoding.papers.fits import cached_fit

RIDGE = ["--model", "ridge", "--backbone", "test_resnet", "--no-pretrained", "--set", "image_size=32"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURAL_ENCODING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextmanager
def files_up_to(n_bytes):
    """Writes fail as on a full disk once a file reaches `n_bytes`."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_loses_nothing(cli, folder, tmp_path):
    run = tmp_path / "run"
    with files_up_to(5000):
        cli("prepare", "folder", folder, "--out", tmp_path / "data.h5", fails="data.h5: File too large")
        cli("fit", folder, "--out", run, *RIDGE, fails="NEURAL_ENCODING_CACHE")
    cli("fit", folder, "--out", run, *RIDGE)
    before = contents(run)
    with files_up_to(10**6):
        cli("fit", folder, "--out", run, *RIDGE, "--seed", 1, "--overwrite", fails="Cannot write")
    assert contents(run) == before
    assert not [*tmp_path.rglob(".partial-*"), *tmp_path.glob("*.h5")]


def test_a_read_only_folder_is_refused_before_any_work(cli, folder, cache, tmp_path, monkeypatch):
    def refuse(path, *_, **__):  # the tests may run as root, whom permissions do not stop
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)
    cli("fit", folder, "--out", tmp_path / "run", *RIDGE, fails="run: Read-only file system")
    with pytest.raises(OSError, match=r"Cannot use the cache.*Read-only"):
        ne.fit(folder, "ridge", backbone="test_resnet", pretrained=False, image_size=32)


def test_a_damaged_cache_is_rebuilt_and_can_be_cleared(cli, folder, cache, tmp_path):
    cli("fit", folder, "--out", tmp_path / "first", *RIDGE)
    for entry, size in zip(cache.rglob("*.maps"), (0, 1000)):
        os.truncate(entry, size)
    assert "damaged" in cli("fit", folder, "--out", tmp_path / "second", *RIDGE)
    np.testing.assert_array_equal(*(np.load(tmp_path / name / "predictions.npy") for name in ("first", "second")))
    (cache / "features" / "mine.npy").write_text("keep")
    assert str(cache) in cli("cache", "--clear")
    assert [path.name for path in cache.rglob("*.*") if path.suffix != ".lock"] == ["mine.npy"]


def test_two_processes_share_a_cache(folder, cache, tmp_path):
    runs = [tmp_path / "first", tmp_path / "second"]
    processes = [subprocess.Popen([COMMAND, "fit", folder, "--out", run, *RIDGE]) for run in runs]
    assert [process.wait() for process in processes] == [0, 0]
    np.testing.assert_array_equal(*(np.load(run / "predictions.npy") for run in runs))
    assert len(list(cache.rglob("*.maps"))) == 4


def test_two_fits_do_not_share_a_run(cli, folder, tmp_path):
    with claim(tmp_path / "run", {"fingerprint": "another"}):
        cli("fit", folder, "--out", tmp_path / "run", *RIDGE, fails="Another process")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to a limit on its data")
def test_too_little_memory(folder, tmp_path):
    fit = [COMMAND, "fit", folder, "--out", tmp_path / "run", *TINY_OPTIONS, "--set=width=5000", "--device=cpu"]
    result = subprocess.run(["prlimit", f"--data={3 * 10**9}", *fit], capture_output=True, text=True)
    assert result.returncode == 1
    assert "Out of memory" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


def test_damaged_and_newer_runs_are_refused(cli, folder, tmp_path):
    run = tmp_path / "run"
    cli("fit", folder, "--out", run, *RIDGE)
    predict = ["predict", run, folder / "images", "--out", tmp_path / "new.npy"]
    os.truncate(run / "weights.safetensors", 10**5)
    cli(*predict, fails="weights.safetensors is damaged")
    (run / "config.json").write_text(json.dumps(json.loads((run / "config.json").read_text()) | {"format": 99}))
    cli(*predict, fails="format 99")


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[: -(10**5)] + bytes(10**5))


def test_a_damaged_checkpoint_is_not_resumed(cli, folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", Mock(side_effect=KeyboardInterrupt))
        assert "goes on from its last whole epoch" in cli(
            "fit", folder, "--out", tmp_path / "run", *TINY_OPTIONS, fails=""
        )
    zero_the_end(tmp_path / "run" / "checkpoint.safetensors")
    assert "Training starts again" in cli("fit", folder, "--out", tmp_path / "run", *TINY_OPTIONS)
    np.testing.assert_array_equal(ne.read_run(tmp_path / "run").predictions, ne.fit(folder, **TINY).run.predictions)
    zero_the_end(tmp_path / "run" / "weights.safetensors")
    cli("predict", tmp_path / "run", folder, "--out", tmp_path / "new.npy", fails="checksum is wrong")


def test_a_loss_that_stays_finite_but_never_settles_is_reported(cli, folder, tmp_path):
    options = ["--model", "resnet-fpf", *RIDGE[2:], "--epochs", 1, "--set", "learning_rate=100"]
    assert "Try a lower learning_rate" in cli("fit", folder, "--out", tmp_path / "run", *options)


def test_cached_fits_are_mended_and_count_towards_the_limit(small, cache, monkeypatch):
    settings = {"backbone": "test_resnet", "pretrained": False, "image_size": 32}
    first = cached_fit(small, "ridge", **settings)
    [weights] = cache.rglob("weights.safetensors")
    os.truncate(weights, 1000)
    np.testing.assert_array_equal(cached_fit(small, "ridge", **settings).run.predictions, first.run.predictions)
    monkeypatch.setenv("NEURAL_ENCODING_CACHE_GB", "0.003")  # room for one such network
    cached_fit(small, "ridge", seed=1, **settings)
    assert not weights.exists()
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 3e6


def test_too_many_voxels_are_refused(small):
    wide = ne.Dataset.from_arrays(small.images[:8], np.zeros((8, 400_001), np.float32))
    with pytest.raises(ValueError, match="up to 200,000 images and 400,000 voxels"):
        ne.fit(wide, "ridge")


def test_help_imports_nothing_heavy():
    imported = run_command("--help", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "typer" in imported
    assert not {line.split("|")[-1].strip() for line in imported.splitlines()} & {"torch", "numpy", "pandas"}


def test_a_file_cut_short_replaces_nothing(cli, folder, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out" / "predicted.npy"
    cli("fit", folder, "--out", run, *RIDGE)
    cli("predict", run, folder, "--out", out)
    before = contents(out.parent)
    with files_up_to(out.stat().st_size - 100):
        assert "Saved" not in cli("predict", run, folder, "--out", out, "--overwrite", fails="npy: File too large")
    assert contents(out.parent) == before


@pytest.mark.parametrize("name", ["a.npy", "a.bmp"])
def test_no_library_hides_a_write_cut_short(name, tmp_path):
    write = {"a.npy": lambda path: np.save(path, np.ones(300)), "a.bmp": Image.new("RGB", (30, 30)).save}[name]
    with files_up_to(1000), pytest.raises(OSError, match="too large"), atomic_path(tmp_path / name) as partial:
        write(partial)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_overwrite_spares_files_that_no_fit_wrote(cli, folder, tmp_path, lists_its_files):
    run, mine = tmp_path / "run", {"history.csv": "epoch,notes\n1,mine\n", "vocabulary.json": '["mine"]'}
    cli("fit", folder, "--out", run, *RIDGE)
    if not lists_its_files:
        config = json.loads((run / "config.json").read_text())
        (run / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"files"}}))
        (run / "parts.json").unlink()  # as in format 1
    for name, text in mine.items():
        (run / name).write_text(text)
    cli("fit", folder, "--out", run, *RIDGE, "--seed", 1, "--overwrite")
    cli("fit", folder, "--out", run, *TINY_OPTIONS, "--overwrite", fails="history.csv was not written by a fit")
    assert {name: (run / name).read_text() for name in mine} == mine


def test_another_split_or_more_images_compute_only_what_is_new(monkeypatch):
    foreseen, computed, store, extract = [], [], ne.Network.store, Extractor.__call__
    monkeypatch.setattr(
        ne.Network, "store", lambda self, taps: foreseen.append(self.missing(taps)) or store(self, taps)
    )
    monkeypatch.setattr(Extractor, "__call__", lambda self, batch: computed.append(len(batch)) or extract(self, batch))
    data = ne.simulate(50, 2, image_size=32)
    for rows in (np.arange(40), np.arange(40)[::-1], np.arange(50)):
        part = ne.Dataset.from_arrays(data.images[rows], data.responses[rows])
        ne.fit(part, "ridge", backbone="test_resnet", pretrained=False, image_size=32)
    assert foreseen == [40, 0, 10]
    assert computed == [40, 10]
