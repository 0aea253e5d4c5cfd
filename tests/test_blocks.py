"""A fit in blocks of voxels is the fit in memory; it keeps to --memory, resumes, and can be shared among jobs."""

import subprocess
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest
from conftest import COMMAND, write_folder
from hypothesis import given, settings
from hypothesis import strategies as st

import neural_encoding as ne
from neural_encoding import large, workspace
from neural_encoding.data import storage
from neural_encoding.memory import own_memory
from neural_encoding.models import model as models
from neural_encoding.models import needs
from neural_encoding.readouts import fused_fields
from neural_encoding.solvers import spectrum

N_IMAGES, RNG = 80, np.random.default_rng(0)
GABOR = ne.Gabor(frequencies=2, top_frequency=5, cells=4, image_size=32)
SPACES = {"gabor": GABOR, "table": RNG.normal(size=(N_IMAGES, 5))}
MODELS = {
    "ridge": (GABOR, ne.LayerRidge()),
    "pca": (GABOR, ne.LayerRidge(reduce="pca", max_features=9)),
    "two spaces": (SPACES, ne.LayerRidge()),
    "banded": (SPACES, ne.Banded()),
    "dual fields": (SPACES, ne.FieldRidge()),
    "fused fields": (GABOR, ne.FusedFields(grid=2)),
    "primal fields": (GABOR, ne.FieldRidge(max_features=20)),
    "stack": (SPACES | {"more": GABOR}, ne.Mix({"table": ne.Banded(), "more": ne.LayerRidge()})),
    "romp in a stack": (SPACES, ne.Mix({"table": ne.Sparse()})),
}


@pytest.fixture(scope="module")
def data():
    """More voxels than images, with a lost session, a gap, a constant voxel and one never measured."""
    simulated = ne.simulate(N_IMAGES, 50, image_size=32, repeats=1)
    responses = simulated.responses.copy()
    responses[:30, 45:55], responses[7, 3], responses[:, 4], responses[:, 5] = np.nan, np.nan, 2, np.nan
    return ne.Dataset.from_arrays(simulated.images, responses, rois=simulated.voxels.roi)


def in_blocks_of(width, patch):
    """Makes a small fit behave as a large one, with every array mapped."""

    def within(*arguments):
        job, found = needs.within(*arguments)
        return job._replace(width=width), found

    patch.setattr(models, "within", within)
    patch.setattr(large, "LARGE", 0)


def assert_same(found, expected):
    np.testing.assert_allclose(found.run.predictions, expected.run.predictions, atol=3e-3)


@pytest.mark.parametrize("name", MODELS)
def test_blocks_and_shares_change_no_prediction(data, name, monkeypatch, tmp_path):
    monkeypatch.setattr(fused_fields, "many_fields", lambda every=fused_fields.many_fields: every()[::12])
    whole = ne.Model(*MODELS[name]).fit(data)
    in_blocks_of(49, monkeypatch)
    assert_same(ne.Model(*MODELS[name]).fit(data), whole)
    assert not list((large.cache_folder() / "work").iterdir())

    for number in (2, 0):  # the job of the second share is lost
        ne.Model(*MODELS[name]).fit_share(data, tmp_path, number, 3)
    written, write = [], workspace._write_block
    monkeypatch.setattr(workspace, "_write_block", lambda *given: written.append(given) or write(*given))
    assert_same(joined := ne.Model(*MODELS[name]).fit(data, tmp_path), whole)
    if name != "romp in a stack":  # which one job fits
        assert {block.start for folder, _, block, _ in written if folder.name != "mix"} == {49, 98}
    assert not (tmp_path / ".parts").exists()
    own = {"table": SPACES["table"][data.test]} if "table" in joined.spaces.by_name else None
    found = ne.load_model(tmp_path).predict(data.images[data.test], own)
    np.testing.assert_allclose(found, joined.run.predictions, atol=1e-5)


@settings(max_examples=5)
@given(st.sets(st.integers(6, 44), min_size=1, max_size=3), st.sampled_from(["banded", "dual fields"]))
def test_no_voxel_depends_on_the_others(data, voxels, name):
    among, alone = (ne.Model(*MODELS[name]).fit(one) for one in (data, data.select_voxels(sorted(voxels))))
    np.testing.assert_allclose(among.run.predictions[:, sorted(voxels)], alone.run.predictions, atol=3e-3)


@pytest.mark.parametrize("name", ["ridge", "banded", "primal fields"])
def test_a_stopped_fit_repeats_no_block_and_no_decomposition(data, name, monkeypatch, tmp_path):
    data, written, decomposed = data.select_voxels(range(60, 150)), [], []
    write, eigh = workspace._write_block, spectrum.torch.linalg.eigh

    def write_until_stopped(folder, results, block, n_voxels):
        if written == [0] and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt
        written.append(block.start)
        write(folder, results, block, n_voxels)

    monkeypatch.setattr(spectrum.torch.linalg, "eigh", lambda matrix: decomposed.append(1) or eigh(matrix))
    whole, once = ne.Model(*MODELS[name]).fit(data), len(decomposed)
    monkeypatch.setattr(workspace, "_write_block", write_until_stopped)
    in_blocks_of(30, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        ne.Model(*MODELS[name]).fit(data, tmp_path / "run")
    assert_same(ne.Model(*MODELS[name]).fit(data, tmp_path / "run"), whole)
    assert written == [0, 30, 60] * (len(written) // 3)
    assert len(decomposed) == 2 * once


def test_mapped_datasets_hold_the_same(folder, tmp_path, monkeypatch):
    trials = pd.read_csv(folder / "trials.csv")
    trials.assign(session=trials.index % 3).to_csv(folder / "trials.csv", index=False)
    expected = ne.load_dataset(folder)
    for module in (large, storage):
        monkeypatch.setattr(module, "LARGE", 0)
    ne.load_dataset(folder).save(tmp_path / "data.h5")
    found = ne.load_dataset(tmp_path / "data.h5")
    assert isinstance(found.responses, np.memmap)
    np.testing.assert_array_equal(found.responses, expected.responses)
    assert found.digest() == expected.digest()


def peak_memory(*arguments):
    """The most GB that the command held, mapped files aside."""
    with subprocess.Popen([COMMAND, *map(str, arguments)]) as process:
        watched, peak = psutil.Process(process.pid), 0
        while process.poll() is None:
            held = watched.memory_info()
            peak = max(peak, held.rss - held.shared)
            time.sleep(0.01)
    assert process.returncode == 0
    return peak / 1e9


@pytest.mark.slow
def test_memory_is_a_bound_from_the_folder_to_the_report(tmp_path):
    """The responses alone take 0.4 GB, and PyTorch as much."""
    rng, source = np.random.default_rng(0), tmp_path / "data"
    small = ne.simulate(1000, 1, image_size=16, repeats=1)
    write_folder(replace(small, trials=small.trials.sort_values("stimulus")), source)
    (source / "voxels.csv").unlink()
    np.save(tmp_path / "x.npy", x := rng.standard_normal((1000, 4), "f"))
    np.save(source / "responses.npy", x @ rng.standard_normal((4, 100_000), "f"))
    fit = ["fit", source, "--model", "ridge", "--features", f"x={tmp_path / 'x.npy'}", "--out", tmp_path / "run"]
    assert peak_memory(*fit, "--memory", 1.1, "--device", "cpu") < 1.1
    assert pd.read_csv(tmp_path / "run" / "scores.csv").pcc.min() > 0.99
    assert peak_memory("report", tmp_path / "run", "--out", tmp_path / "report") < 1.1


def test_a_fit_that_cannot_keep_to_its_memory_or_disk_does_not_start(cli, folder, tmp_path, monkeypatch):
    fit = ["fit", folder, "--model", "rf-ridge", "--backbone", "resnet18", "--no-pretrained", "--out", tmp_path / "run"]
    monkeypatch.setenv("NEURAL_ENCODING_CACHE", str(tmp_path / "cache"))
    assert "GB of memory" in cli(*fit, "--dry-run", "--folds", 3)
    cli(*fit, "--memory", 0.2, fails="and may have 0.2")
    cli(*fit, "--memory", 0.2, "--dry-run", fails="and may have 0.2")
    cli(*fit, "--memory", -1, fails="a number of GB")
    monkeypatch.setattr(models, "_free_disk", lambda *_: 1e6)
    cli(*fit, fails="GB of disk")
    assert not (tmp_path / "run").exists()
    assert not list((tmp_path / "cache").rglob("*.maps"))


def test_classes_of_your_own_are_neither_split_nor_resumed(data, monkeypatch, tmp_path):
    class Shared(ne.Regression):
        def regress(self, x, y):
            return x.T @ y.mean(dim=1, keepdim=True).expand_as(y) / x.numel()

    class Edited(ne.ImageSpace):
        def forward(self, pixels):
            return pixels[:, ::8, ::8, channel].flatten(1)

    whole, channel, write = ne.Model(GABOR, Shared()).fit(data), 0, workspace._write_block
    in_blocks_of(49, monkeypatch)
    assert_same(ne.Model(GABOR, Shared()).fit(data), whole)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(workspace, "_write_block", lambda *given: write(*given) or 1 / 0)
        ne.Model(Edited(image_size=32)).fit(data, tmp_path / "run")
    channel = 2
    assert_same(ne.Model(Edited(image_size=32)).fit(data, tmp_path / "run"), ne.Model(Edited(image_size=32)).fit(data))


def test_a_wide_table_is_forecast_and_stored_by_its_images(data, tmp_path):
    wide = {"x": np.random.default_rng(0).standard_normal((N_IMAGES, 20_000), "f")}
    forecast = ne.fit(data, "rf-ridge", features=wide, dry_run=True)
    ne.fit(data, "rf-ridge", features=wide, out=tmp_path)
    assert forecast.memory < own_memory() / 1e9 + 1
    assert 0.5 < forecast.run * 1e9 / (tmp_path / "weights.safetensors").stat().st_size < 2
