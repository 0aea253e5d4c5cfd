"""Users' own features, networks and trial regressors, through each interface."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import write_folder
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import neural_encoding as ne
from neural_encoding.data.image_features import features_of, read_features
from neural_encoding.nets import backbone
from neural_encoding.nets.extraction import Extractor, Tap
from neural_encoding.nets.grid import describe_fields

RESNET = {"backbone": "resnet18", "pretrained": False, "image_size": 32}


@pytest.fixture
def planted(tmp_path):
    """A folder whose first voxel follows a rating and whose second an array; the table; and the array."""
    data, rng = ne.simulate(120, 1, image_size=32, repeats=1), np.random.default_rng(0)
    table = pd.DataFrame({"image": data.stimuli.image + ".png", "size": rng.normal(size=120), "age": rng.random(120)})
    array = rng.normal(size=(120, 6))
    data.trial_responses[:] = np.c_[table["size"], array[:, 2], table.age + array[:, 0]][data.trials.stimulus]
    folder = write_folder(data, tmp_path / "recording")
    (folder / "captions.csv").unlink()
    order = pd.Index(table.image).get_indexer(ne.load_dataset(folder).stimuli.image)
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "ratings.csv", index=False)
    np.save(tmp_path / "by-stimulus.npy", array[order])
    np.save(tmp_path / "by-name.npy", array)
    return folder, table, array


@pytest.mark.parametrize("model", ["banded-ridge", "ridge", "rf-ridge", "stack"])
def test_files_of_features_on_the_command_line(cli, planted, tmp_path, monkeypatch, model):
    folder, table, array = planted
    monkeypatch.setattr(backbone, "_load", lambda *_: pytest.fail("a network was loaded"))
    ratings, run, out = f"--features=ratings={tmp_path / 'ratings.csv'}", tmp_path / "run", tmp_path / "new.npy"
    cli("fit", folder, "--model", model, ratings, f"--features=array={tmp_path / 'by-stimulus.npy'}", "--out", run)
    assert pd.read_csv(run / "scores.csv").pcc.min() > 0.97
    cli("predict", run, folder / "images", ratings, "--out", out, fails="--features array=FILE")
    cli("predict", run, folder / "images", ratings, f"--features=array={tmp_path / 'by-name.npy'}", "--out", out)
    assert np.corrcoef(np.load(out)[:, :2].T, [table["size"], array[:, 2]]).diagonal(2).min() > 0.99
    cli("report", run, "--out", tmp_path / "report")


def test_folds_and_studies_take_features(cli, planted, tmp_path):
    folder, ratings = planted[0], f"ratings={tmp_path / 'ratings.csv'}"
    assert "Fitting rf-ridge" in cli("fit", folder, "--features", ratings, "--folds", 3, "--out", tmp_path / "folds")
    assert ne.read_run(tmp_path / "folds").scores.pcc[0] > 0.99
    config = tmp_path / "study.toml"
    config.write_text('datasets = ["recording"]\nmodels = ["ridge"]\n[settings]\nfeatures = { mine = "ratings.csv" }')
    assert ne.run_study(config, tmp_path / "study").status.tolist() == ["done"]
    planted[1].assign(size=0).to_csv(tmp_path / "ratings.csv", index=False)
    assert ne.run_study(config, tmp_path / "study", dry_run=True).status.tolist() == ["to do"]


def test_mistakes_with_features_name_their_cause(cli, planted, tmp_path):
    folder, table, array = planted
    table[1:].to_csv(tmp_path / "short.csv", index=False)
    np.save(tmp_path / "short.npy", array[1:])
    for option, cause in {
        "ratings.csv": "NAME=FILE",
        f"mine={tmp_path / 'none.csv'}": "none.csv",
        f"mine={tmp_path / 'short.csv'}": "no row for scene00000.png in",
        f"mine={tmp_path / 'short.npy'}": "120 images but 119 rows in",
    }.items():
        cli("fit", folder, "--model=ridge", "--features", option, "--out", tmp_path / "run", fails=cause)
    assert not (tmp_path / "run").exists()


@given(st.permutations(range(6)), st.permutations(["a", "b", "c"]), st.sampled_from(["{}.png", "{}", "stimuli/{}.png"]))
def test_a_table_gives_the_same_in_any_order_and_spelling(rows, columns, spelling):
    images = ne.simulate(5, image_size=16).images.called(f"{number}.png" for number in range(5))
    table = pd.DataFrame(np.arange(18).reshape(6, 3), columns=["a", "b", "c"])
    shuffled = table.assign(image=[spelling.format(number) for number in range(6)]).loc[rows, [*columns, "image"]]
    np.testing.assert_array_equal(features_of(images, read_features(shuffled), None, ["a", "b", "c"])[0], table[:5])


def test_nameless_pixels_are_not_paired_with_numbered_rows():
    data = ne.Dataset.from_arrays(np.random.default_rng(0).random((30, 8, 8, 3)), np.arange(30.0))
    table = pd.DataFrame({"image": range(30), "value": np.arange(30.0)})[::-1]
    model = ne.fit(data, "ridge", features={"mine": table})
    np.testing.assert_allclose(model.predict(data.images[20:23], {"mine": table})[:, 0], [20, 21, 22], atol=0.1)
    with pytest.raises(ValueError, match="3 images but 30 rows"):
        model.predict(list(data.images[20:23]), {"mine": table})


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.edges, self.norm, self.gain = nn.Conv2d(3, 4, 5, stride=4), nn.BatchNorm2d(4), 1

    def forward(self, pixels):
        return (self.gain * self.norm(self.edges(pixels))).relu()


def test_a_run_says_which_module_it_needs(cli, small, folder, tmp_path):
    module, run = Mine(), tmp_path / "run"
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    model = ne.fit(small, "rf-ridge", features={"mine": ne.Network(module, image_size=32)}, out=run)
    assert module.training
    torch.testing.assert_close(module.state_dict(), before)
    assert "Mine" in json.loads((run / "config.json").read_text())["facts"]["module"]
    cli("predict", run, folder, "--out", tmp_path / "new.npy", fails="ne.load_model(run, features={'mine': module})")
    loaded = ne.load_model(run, features={"mine": Mine()})  # with other weights: the run has the right ones
    np.testing.assert_array_equal(loaded.predict(small.images[:4]), model.predict(small.images[:4]))

    module.gain = -1  # the same weights, and another function
    with pytest.raises(ValueError, match="does not compute what"):
        ne.load_model(run, features={"mine": module})
    with pytest.raises(FileExistsError):
        ne.fit(small, "rf-ridge", features={"mine": ne.Network(module, image_size=32)}, out=run)
    other = ne.fit(small, "rf-ridge", features={"mine": ne.Network(module, image_size=32)})
    np.testing.assert_allclose(other.predict(small.images[small.test]), other.run.predictions, atol=1e-4)


def test_features_are_those_that_the_model_reads(small):
    model = ne.fit(small, "ridge", backbone="resnet18.a1_in1k", image_size=32, layers="layer2", precision="float32")
    extract = Extractor(backbone.Backbone("resnet18.a1_in1k", True, 32), [Tap("layer2", 1)], torch.float32)
    expected = extract(torch.from_numpy(small.images[:3].resized(32)) / 255)[0].flatten(1)
    np.testing.assert_allclose(model.features(small.images[:3]), expected, atol=1e-4)


def test_evaluate_refuses_another_recording_of_the_same_shape(small):
    model = ne.fit(small, "ridge", **RESNET)
    for other in (ne.simulate(60, 2, image_size=48, subject=2), ne.simulate(60, 2, image_size=48, seed=1)):
        with pytest.raises(ValueError, match="another recording"):
            ne.evaluate(model, other)


def test_without_captions_or_a_model_fit_takes_rf_ridge_and_says_so(cli, folder, tmp_path):
    (folder / "captions.csv").unlink()
    tiny = [f"--set={key}={value}" for key, value in RESNET.items()]
    assert "Fitting rf-ridge" in cli("fit", folder, "--out", tmp_path / "run", *tiny)
    cli("fit", folder, "--model=atten-rf", "--out", tmp_path / "other", *tiny, fails="--captions-from")


@pytest.mark.parametrize("readout", ["gaussian", "rf-ridge"])
def test_wide_images_keep_their_shape_and_fields_are_in_their_frame(readout):
    images = np.random.default_rng(0).integers(256, size=(400, 8, 16, 1), dtype=np.uint8)
    images = images.repeat(4, 1).repeat(4, 2).repeat(3, 3)
    y, x = np.meshgrid((16 - np.arange(32) - 0.5) / 64, (np.arange(64) + 0.5) / 64 - 0.5, indexing="ij")
    planted = np.array([[0.3, 0.12], [-0.2, -0.1]])
    fields = np.stack([np.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * 0.06**2)) for a, b in planted])
    data = ne.Dataset.from_arrays(images, np.einsum("nhw,vhw->nv", images[..., 0], fields))
    model = ne.Model(ne.Network(nn.AvgPool2d(2), image_size=32), readout).fit(data)
    assert model.frame == (32, 64)
    assert model.run.scores.pcc.min() > 0.8
    drawn = model.receptive_fields()
    assert drawn.shape[2] / drawn.shape[1] == pytest.approx(2, rel=0.05)
    np.testing.assert_allclose(describe_fields(torch.from_numpy(drawn))[:, :2], planted, atol=0.06)
    np.testing.assert_allclose(ne.map_fields(model, data.images)[["field_x", "field_y"]], planted, atol=0.05)
    assert ne.attribute_pixels(model, images[:1], steps=2).shape == (1, 32, 64)
    assert ne.synthesise_images(model, steps=2).images.shape == (1, 32, 64, 3)


@pytest.mark.parametrize("use", ["--nuisances", "--trial-features"])
@pytest.mark.parametrize("effect", [3, 0])
def test_a_trial_regressor_helps_where_it_acts_and_not_elsewhere(cli, tmp_path, use, effect):
    rng, shown, file = np.random.default_rng(0), np.tile(np.arange(300), 2), tmp_path / "data.h5"
    ratings, trials = rng.normal(size=(300, 2)), pd.DataFrame({"run": rng.integers(6, size=600), "rt": rng.random(600)})
    drift = (trials.run % 2 + trials.rt).to_numpy()[:, None]
    responses, split = (
        ratings[shown] + effect * drift + 0.5 * rng.normal(size=(600, 2)),
        ["train", "train", "test"] * 100,
    )
    ne.Dataset.from_arrays(rng.random((300, 8, 8)), responses, shown=shown, trials=trials, split=split).save(file)
    np.save(tmp_path / "ratings.npy", ratings)
    fit = ["fit", file, "--model=banded-ridge", f"--features=ratings={tmp_path / 'ratings.npy'}"]
    cli(*fit, "--out", tmp_path / "without")
    cli(*fit, use, "run,RT", "--out", tmp_path / "with")
    without, with_ = (ne.read_run(tmp_path / name).scores.pcc.mean() for name in ("without", "with"))
    assert with_ > 0.9
    assert with_ - without > 0.2 if effect else abs(with_ - without) < 0.01
    again = ne.evaluate(ne.load_model(tmp_path / "with"), file, features={"ratings": ratings})
    assert again.pcc.mean() == pytest.approx(with_, abs=1e-4)
    cli(*fit, use, "run,rt", "--folds=2", "--out", tmp_path / "folds")
    assert ne.read_run(tmp_path / "folds").scores.pcc.mean() > 0.9
    cli(*fit, use, "pupil", "--out", tmp_path / "other", fails="theirs are: rt, run")
