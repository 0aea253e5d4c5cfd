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
from neural_encoding.data.formats.tables import with_numbers
from neural_encoding.data.image_features import features_of, read_features
from neural_encoding.nets import backbone
from neural_encoding.nets.extraction import Extractor, Tap
from neural_encoding.nets.grid import describe_fields
from neural_encoding.report.collection import collect
from neural_encoding.study.config import StudyConfig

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


def test_other_features_are_another_model_and_not_another_seed(planted, cli, tmp_path):
    folder, array = planted[0], np.load(tmp_path / "by-stimulus.npy")
    fits = {"a": ne.Model(array), "b": ne.Model(array[::-1], seed=1)}
    fits = {name: model.fit(folder, tmp_path / name) for name, model in fits.items()}
    assert (comparison := ne.compare(fits)).p.min() < 0.01
    assert (comparison.varies == "test images").all()
    assert {entry.model for entry in collect([tmp_path / "a", tmp_path / "b"]).entries} == {"ridge (a)", "ridge (b)"}


def test_one_name_is_one_model_across_subjects(tmp_path):
    for subject in (1, 2):
        data = ne.simulate(40, 1, image_size=16, seed=subject)
        np.save(file := tmp_path / f"{subject}.npy", data.responses)
        ne.fit(data, "ridge", features={"mine": file}, out=tmp_path / "runs" / str(subject))
    assert len({entry.model.split(" (2")[0] for entry in collect([tmp_path / "runs"]).entries}) == 1


@pytest.mark.parametrize("way", ["Image", "nsdId", "unnamed", "column", "npz"])
def test_numbers_that_name_images_pair_by_name(way, tmp_path):
    ids = np.random.default_rng(0).permutation(np.arange(100, 400, 10))
    images = ne.simulate(30, 1, image_size=16).images.called([f"{number}.png" for number in ids])
    table = pd.DataFrame({"value": np.sort(ids) / 10}, np.sort(ids))
    np.savez(tmp_path / "f.npz", features=table.to_numpy(), image=[f"{number}.png" for number in table.index])
    ways = {"unnamed": table, "column": table.reset_index(names="image_id"), "npz": tmp_path / "f.npz"}
    given = ways.get(way, table.rename_axis(way))
    np.testing.assert_array_equal(features_of(images, read_features(given), given)[0], ids[:, None] / 10)


def test_experiments_take_features(planted, cli, tmp_path):
    folder, table, _ = planted
    model = ne.fit(folder, "ridge", features={"rated": table}, out=tmp_path / "run")
    table.to_csv(tmp_path / "t.csv", index=False)
    run, images, rated = tmp_path / "run", folder / "images", f"rated={tmp_path / 't.csv'}"
    cli("rank", run, images, "--voxel", 0, "--features", rated, "--out", tmp_path / "rank.csv")
    assert pd.read_csv(tmp_path / "rank.csv").image[0] == table.image[table["size"].idxmax()]
    contrast = ["contrast", run, images, images, "--features", rated, "--out", tmp_path / "contrast.csv"]
    cli(*contrast, fails="--second-features")
    table.assign(size=table["size"] - 1).to_csv(tmp_path / "less.csv", index=False)
    cli(*contrast, "--second-features", f"rated={tmp_path / 'less.csv'}")
    assert pd.read_csv(tmp_path / "contrast.csv").difference[0] > 0.5
    np.testing.assert_allclose(ne.evaluate(model, folder, features=table).pcc, model.run.scores.pcc, atol=1e-4)


def test_a_studys_shared_backbone_stays_out_of_a_variant_of_features():
    study = StudyConfig(
        datasets=["d"],
        models=["ridge"],
        settings=RESNET,
        variants={"t": {"model": "ridge", "features": {"x": "f.csv"}}},
    )
    assert [study.settings_of(entry, 0).backbone for entry in study.entries.values()] == ["resnet18", None]


def test_a_module_of_one_size_takes_wide_images_as_squares(small, tmp_path):
    module = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(3 * 8 * 8, 5))
    wide = ne.Dataset.from_arrays([image[:24] for image in small.images], small.responses)
    with pytest.warns(UserWarning, match="only squares"):
        model = ne.Model(ne.Network(module, "2", image_size=32)).fit(wide, tmp_path)
    loaded = ne.load_model(tmp_path, features=module)
    np.testing.assert_allclose(loaded.predict(wide.images[wide.test]), model.run.predictions, atol=1e-5)


class Log(nn.Module):
    def forward(self, images):
        return images.log()


def test_features_that_are_not_finite_are_refused_by_image(small):
    images = [image | 1 for image in small.images]
    images[7] = images[7] * 0
    data = ne.Dataset.from_arrays(images, small.responses)
    with pytest.raises(ValueError, match=f"{data.stimuli.image[7]} are not all finite"):
        ne.Model(ne.Network(nn.Sequential(Log()), "0", image_size=48)).fit(data)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("stack", {"epochs": 3}, "only your features"),
        ("ridge", {"precision": "bfloat16"}, "none is named"),
        ("atten-rf", {}, "banded-ridge and stack do"),
        ("ridge", {"features": ne.Network(nn.Conv2d(3, 2, 1), pretrained=False)}, "give a new module"),
        ("ridge", {"features": pd.DataFrame({"embedding": list(np.ones((60, 2)))})}, "holds arrays"),
    ],
)
def test_what_would_have_no_effect_is_refused(small, model, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ne.fit(small, model, **{"features": np.ones((60, 2))} | settings)


@given(st.lists(st.one_of(st.integers(-(10**14), 10**14), st.floats(-1e12, 1e12)), min_size=1, max_size=6))
def test_plain_numbers_are_read_exactly(values):
    found = with_numbers("table.csv", pd.DataFrame({"x": list(map(repr, values))})).x
    assert found.tolist() == values
    assert (found.dtype.kind == "i") == all(isinstance(value, int) for value in values)
