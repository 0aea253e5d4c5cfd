"""Datasets and runs that earlier releases stored still open, whole. Never write the files in formats/ again."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neural_encoding as ne
from neural_encoding.data import storage
from neural_encoding.models import run

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize("version", range(1, storage.FORMAT + 1))
def test_datasets(version):
    data = ne.load_dataset(FORMATS / f"dataset-{version}.h5")
    assert (len(data.images), len(data.test), data.images[19].shape) == (20, 2, (16, 16, 3))
    assert list(data.voxels.roi) == ["simulated-position", "simulated-colour", "simulated-shape"]
    assert all(captions[0].startswith("a ") for captions in data.captions)
    means = pd.DataFrame(np.asarray(data.trial_responses)).groupby(data.trials.stimulus).mean()
    np.testing.assert_allclose(data.responses, means, atol=1e-6)


@pytest.mark.parametrize(
    "folder", [f for v in range(1, run.FORMAT + 1) for f in FORMATS.glob(f"run-{v}-*")], ids=lambda f: f.name
)
def test_runs(folder):
    data, model = ne.load_dataset(FORMATS / "dataset-1.h5"), ne.load_model(folder)
    np.testing.assert_allclose(model.predict(data.images[data.test]), np.load(folder / "predictions.npy"), atol=1e-3)
    np.testing.assert_allclose(model.run.scores.mse, pd.read_csv(folder / "scores.csv").mse, rtol=1e-5)


def test_the_current_run_format_has_examples():
    assert list(FORMATS.glob(f"run-{run.FORMAT}-*"))
