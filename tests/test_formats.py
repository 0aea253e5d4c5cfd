"""Datasets and runs that earlier releases stored still open, whole. Never write the files in formats/ again."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neural_encoding as ne
from neural_encoding.data import storage
from neural_encoding.models import run
from neural_encoding.models.recipes import MODELS

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", range(1, storage.FORMAT + 1))
def test_datasets(version):
    data = ne.load_dataset(FORMATS / f"dataset-{version}.h5")
    assert (len(data.images), len(data.test), data.images[19].shape) == (20, 2, (16, 16, 3))
    assert list(data.voxels.roi) == ["simulated-position", "simulated-colour", "simulated-shape"]
    assert all(captions[0].startswith("a ") for captions in data.captions)
    means = pd.DataFrame(np.asarray(data.columns().trial_responses)).groupby(data.trials.stimulus).mean()
    np.testing.assert_allclose(data.columns().responses, means, atol=1e-6)
    assert data.responses.shape[2:] == {1: (), 2: (2,)}[version]


@pytest.mark.parametrize(
    "folder", [f for v in range(1, run.FORMAT + 1) for f in FORMATS.glob(f"run-{v}-*")], ids=lambda f: f.name
)
def test_runs(folder):
    data, model = ne.load_dataset(FORMATS / "dataset-1.h5"), ne.load_model(folder)
    np.testing.assert_allclose(model.predict(data.images[data.test]), np.load(folder / "predictions.npy"), atol=1e-3)
    np.testing.assert_allclose(model.run.scores.mse, pd.read_csv(folder / "scores.csv").mse, rtol=1e-5)


def test_the_current_run_format_has_examples():
    assert list(FORMATS.glob(f"run-{run.FORMAT}-*"))


@pytest.fixture(scope="module")
def every_model(tmp_path_factory):
    """A dataset and tiny runs that commit 2890c75 wrote, each beside an .npz of what its methods returned there.

    The large random weights repeat, so that the archive is small.
    """
    shutil.unpack_archive(FORMATS / "every-model-1.tar.xz", folder := tmp_path_factory.mktemp("format-1"))
    return folder


VARIANTS = ["atten-rf-multilayer", "atten-rf-no-rf", "atten-rf-no-attention", "ridge-vit", "captioner"]


@pytest.mark.xdist_group("format-1")
@pytest.mark.parametrize("name", [*(name for name in MODELS if name not in ("banded-ridge", "pyramid")), *VARIANTS])
def test_every_model_of_format_1(every_model, name, tmp_path):
    data, model = ne.load_dataset(every_model / "data.h5"), ne.load_model(every_model / name)
    images, expected = data.images[data.test], dict(np.load(every_model / f"{name}.npz"))
    if "caption" in expected:
        assert model.caption(images) == expected["caption"].tolist()
    if "receptive_fields" in expected:
        np.testing.assert_allclose(model.receptive_fields(), expected["receptive_fields"], rtol=1e-4, atol=1e-6)
    if name != "captioner":
        spread = expected["predict"].std(axis=0).max()
        np.testing.assert_allclose(model.predict(images), expected["predict"], atol=1e-4 + 1e-3 * spread, rtol=0)
        np.testing.assert_allclose(ne.evaluate(model, data).mse, model.run.scores.mse, rtol=1e-2)
        model.save(tmp_path)  # in the current format
        np.testing.assert_array_equal(ne.load_model(tmp_path).predict(images), model.predict(images))


@pytest.mark.xdist_group("format-1")
def test_folds_of_format_1(every_model):
    data, pooled = ne.load_dataset(every_model / "data.h5"), ne.read_run(every_model / "folds")
    held = (pooled.stimuli.fold == 2).to_numpy()
    found = ne.load_model(every_model / "folds" / "fold-2").predict(data.images[held])
    np.testing.assert_allclose(found, pooled.predictions[held], atol=0.05)
