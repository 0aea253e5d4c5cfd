"""Donors help, never hurt, leak nothing, are fitted once, and are not needed afterwards."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import write_folder
from PIL import Image

import neural_encoding as ne
from neural_encoding.features import borrowed

pytestmark = pytest.mark.xdist_group("borrowing")
NETWORK = {"backbone": "resnet18.a1_in1k", "image_size": 32}
OPTIONS = ["--backbone", "resnet18.a1_in1k", "--set", "image_size=32"]


@pytest.fixture(scope="module")
def data():
    return ne.simulate(240, 6, image_size=32, n_test=160, noise=2)


@pytest.fixture(scope="module")
def donor():
    return ne.simulate(500, 16, image_size=32, seed=1)


@pytest.fixture(scope="module")
def alone(data):
    return ne.fit(data, "rf-ridge", **NETWORK)


def mean_r(model):
    return model.run.scores.pcc.mean()


def test_a_donor_helps_is_fitted_once_and_is_not_needed_to_predict(data, donor, alone, tmp_path, monkeypatch, cli):
    donor.save(tmp_path / "donor.h5")
    data.save(tmp_path / "data.h5")
    model = ne.fit(data, "rf-ridge", **NETWORK, borrow=[tmp_path / "donor.h5"])
    assert mean_r(model) > mean_r(alone) + 0.01

    assert model.receptive_fields().shape == alone.receptive_fields().shape
    monkeypatch.setattr(borrowed, "train_core", lambda *_: pytest.fail("the donors were fitted again"))
    cli(
        "fit",
        tmp_path / "data.h5",
        "--out",
        tmp_path / "run",
        "--model",
        "ridge",
        *OPTIONS,
        "--borrow",
        tmp_path / "donor.h5",
    )
    (tmp_path / "donor.h5").unlink()
    monkeypatch.setenv("NEURAL_ENCODING_CACHE", str(tmp_path / "empty"))
    loaded = ne.load_model(tmp_path / "run")
    np.testing.assert_allclose(loaded.predict(data.images[data.test]), loaded.run.predictions, atol=1e-3)
    assert mean_r(loaded) > mean_r(ne.fit(data, "ridge", **NETWORK))


def test_a_shuffled_donor_costs_next_to_nothing(data, donor, alone):
    shuffled = ne.Dataset.from_arrays(donor.images, np.random.default_rng(0).permutation(donor.responses))
    run = ne.fit(shuffled, "ridge", **NETWORK)
    with pytest.warns(ne.NeuralEncodingWarning, match="no better than chance"):
        assert mean_r(ne.fit(data, "rf-ridge", **NETWORK, borrow=shuffled)) == pytest.approx(mean_r(alone), abs=1e-3)
    assert mean_r(ne.fit(data, "rf-ridge", **NETWORK, borrow=run)) > mean_r(alone) - 0.005


def test_a_donors_responses_to_test_images_and_their_copies_reach_nothing(tmp_path):
    data, twin = (ne.simulate(60, 2, image_size=64, n_test=12, subject=subject) for subject in (1, 2))
    folder = write_folder(twin, tmp_path / "twin")
    for path in sorted(folder.glob("images/*.png"))[-6:]:
        Image.open(path).resize((96, 96)).save(path)
    first = ne.fit(data, "rf-ridge", **NETWORK, borrow=folder)
    assert first.facts["donor_images_dropped"] == 12

    responses = np.load(folder / "responses.npy")
    responses[np.isin(twin.trials.stimulus, twin.test)] *= -1
    np.save(folder / "responses.npy", responses)
    shutil.rmtree(ne.cache.cache_folder() / "fits")
    np.testing.assert_array_equal(
        ne.fit(data, "rf-ridge", **NETWORK, borrow=folder).run.predictions, first.run.predictions
    )


def test_a_run_is_lent_unless_it_has_seen_the_test_images(data, donor, alone, tmp_path):
    ne.fit(donor, "rf-ridge", **NETWORK, out=tmp_path / "donor")
    model = ne.fit(data, "rf-ridge", **NETWORK, borrow=tmp_path / "donor", out=tmp_path / "run")
    assert mean_r(model) > mean_r(alone) + 0.01
    shutil.rmtree(tmp_path / "donor")
    np.testing.assert_allclose(
        ne.load_model(tmp_path / "run").predict(data.images[data.test]), model.run.predictions, atol=1e-3
    )

    enlarged = [np.asarray(donor.images.picture(row).resize((64, 64))) for row in donor.train[:10]]
    images, split = [*ne.simulate(20, image_size=64, seed=2).images, *enlarged], ["train"] * 20 + ["test"] * 10
    with pytest.raises(ValueError, match="has learned from 10 of"):  # through its own donor
        ne.fit(
            ne.Dataset.from_arrays(images, data.responses[:30], split=split),
            "ridge",
            **NETWORK,
            borrow=tmp_path / "run",
        )


def test_a_changed_donor_is_another_fit_and_a_missing_one_is_named(data, donor, tmp_path, cli):
    changed = replace(donor, responses=-donor.responses)
    models = [ne.models.registry.create_model("rf-ridge", NETWORK | {"borrow": one}) for one in (donor, changed)]
    assert len({model.describe(data)["fingerprint"] for model in models}) == 2
    with pytest.raises(FileNotFoundError, match="nobody"):
        ne.fit(data, "rf-ridge", **NETWORK, borrow=tmp_path / "nobody")


def test_the_learning_curve_command(data, donor, alone, tmp_path, cli):
    data.save(tmp_path / "data.h5")
    ne.fit(donor, "ridge", **NETWORK, out=tmp_path / "donor")
    command = ["learning-curve", tmp_path / "data.h5", "--out", tmp_path / "curve.csv", *OPTIONS, "--images", "20,80"]
    cli(*command, "--repeats", "3", "--borrow", tmp_path / "donor")
    r = pd.read_csv(tmp_path / "curve.csv").query("roi == 'all'").set_index(["images", "donors"]).pcc
    assert r[80, False] == pytest.approx(mean_r(alone), abs=1e-3)
    assert r[20, False] < min(r[20, True], r[80, False])
    assert (tmp_path / "curve.png").stat().st_size > 10_000
    cli(*command, fails="already exists")
