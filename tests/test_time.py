"""Responses with a time axis: read, fitted, scored, compared and reported."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import write_folder
from scipy import io, stats

import neural_encoding as ne
from neural_encoding.analysis.exports import voxel_results
from neural_encoding.analysis.scores import significance
from neural_encoding.data.donors import Donor
from neural_encoding.models import posing

TIMES = [-0.1, 0.08, 0.2]
NETWORK = {"backbone": "test_resnet", "pretrained": False, "image_size": 32}


class Spots(ne.ImageSpace):
    def forward(self, pixels):
        return pixels[:, 2::4, 2::4]


@pytest.fixture(scope="module")
def data():
    return ne.simulate(80, 3, rois={"early": "position", "late": "shape"}, times=TIMES, image_size=32, n_test=30)


@pytest.fixture(scope="module")
def model(data):
    return ne.fit(data, "rf-ridge", **NETWORK)


@pytest.fixture
def timed_folder(data, tmp_path):
    pd.DataFrame({"time": TIMES}).to_csv(write_folder(data, tmp_path / "recording") / "times.csv", index=False)
    return tmp_path / "recording"


def test_v4_units_in_two_of_eight_bins(cli, recordings, tmp_path):
    source, folder, run = recordings / "v4/201025", tmp_path / "data", tmp_path / "run"
    trials = pd.read_csv(source / "trials.csv").groupby("split").head(300)
    units = stats.zscore(np.load(source / "responses.npy")[trials.index])
    responses = np.random.default_rng(0).normal(0, 0.5, (*units.shape, 8))
    responses[:, :, 3:5] += units[:, :, None]
    (folder / "images").mkdir(parents=True)
    for name in trials.image:
        shutil.copy(source / "images" / name, folder / "images")
    trials.to_csv(folder / "trials.csv", index=False)
    np.save(folder / "responses.npy", responses)
    pd.DataFrame({"time": np.arange(-1, 7) * 0.05}).to_csv(folder / "times.csv", index=False)

    small = [
        "--backbone",
        "resnet18.a1_in1k",
        "--set",
        "image_size=48",
        "--set",
        "layers=layer2",
        "--set",
        "max_features=256",
    ]
    cli("fit", folder, "--out", run, "--model", "ridge", *small)
    scores = pd.read_csv(run / "scores.csv")
    assert list(scores) == ["voxel", "roi", "time", "pcc", "r2", "mse", "noise_ceiling"] and len(scores) == 89 * 8
    means = scores.groupby("time").pcc.mean()
    assert means[[0.1, 0.15]].min() > 0.25
    assert means.drop([0.1, 0.15]).abs().max() < 0.03  # chance is 0 ± 0.0075, for 89 units and 200 images

    assert "89 voxels x 8 times" in cli("predict", run, folder / "images", "--out", tmp_path / "new.npy")
    rows = pd.Index(pd.read_csv(tmp_path / "new.images.csv").image).get_indexer(trials.image[trials.split == "test"])
    r = stats.pearsonr(np.load(tmp_path / "new.npy")[rows], responses[trials.split == "test"]).statistic
    np.testing.assert_allclose(r.ravel(), scores.pcc, atol=0.01)

    cli("report", run, "--out", tmp_path / "report")
    page = (tmp_path / "report/index.html").read_text()
    assert all(f"{mean:.3f}" in page for mean in means) and f"at {means.idxmax():g} s" in page


def test_data_without_time_keep_their_shapes_and_formats(data, tmp_path):
    plain = data.at(0.08)
    plain.voxels["time"] = 7  # a column of the user's
    run = ne.fit(plain, "ridge", out=tmp_path, **NETWORK).run
    assert plain.times is None and run.times is None and run.predictions.shape == (30, 6)
    assert list(pd.read_csv(tmp_path / "scores.csv")) == ["voxel", "roi", "pcc", "r2", "mse", "noise_ceiling"]
    assert json.loads((tmp_path / "config.json").read_text())["format"] == 2
    assert not (tmp_path / "ceilings.npy").exists()


@pytest.mark.parametrize("name", ["ridge", "rf-ridge", "banded-ridge"])
def test_each_time_is_fitted_as_if_alone(data, name):
    run, alone = (ne.fit(some, name, **NETWORK).run for some in (data, data.at(0.2)))
    np.testing.assert_allclose(run.predictions[:, :, 2], alone.predictions, atol=2e-3)
    pd.testing.assert_frame_equal(run.at(0.2).scores, alone.scores, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("pyramid", NETWORK),
        ("stack", NETWORK | {"members": "ridge,rf-ridge"}),
        ("atten-rf", NETWORK | {"width": 8, "grid": 2, "max_words": 4, "epochs": 1, "tune": True}),
    ],
)
def test_other_models_save_and_predict(data, name, settings, tmp_path):
    ne.fit(data, name, out=tmp_path, **settings)
    model = ne.load_model(tmp_path)
    assert model.run.times.tolist() == TIMES and model.run.predictions.shape == (30, 6, 3)
    np.testing.assert_allclose(model.predict(data.images[data.test]), model.run.predictions, atol=5e-3)


def test_layers_and_shares_follow_time():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 120, 3))
    responses = np.stack([first, second], axis=2) + rng.normal(0, 0.3, (120, 3, 2))
    data = ne.Dataset.from_arrays(rng.integers(256, size=(120, 8, 8, 3), dtype=np.uint8), responses, times=[0.1, 0.3])
    shares = ne.fit(data, "banded-ridge", features={"first": first, "second": second}).shares()
    assert (shares["first"][shares.time == 0.1] > 0.9).all() and (shares["second"][shares.time == 0.3] > 0.9).all()


def test_ceilings_are_those_of_each_time(data):
    for place in range(3):
        alone = ne.Dataset.from_arrays(
            data.images, data.trial_responses[:, :, place], shown=data.trials.stimulus, split=data.stimuli.split
        )
        np.testing.assert_allclose(data.ceilings[:, place], alone.voxels.noise_ceiling)
    np.testing.assert_array_equal(data.select_rois("late").ceilings, data.ceilings[3:])


def test_sessions_lose_their_drift_and_keep_the_time_course(data):
    rng, sessions = np.random.default_rng(0), np.arange(len(data.trials)) % 2
    clean = rng.normal(size=(len(sessions), 2, 3)) * [1, 3, 1] + [0, 10, 5]
    drifted = np.where(sessions[:, None, None], 4 * clean + 7, clean)

    def prepared(responses):
        return ne.Dataset.from_arrays(
            data.images, responses, shown=data.trials.stimulus, split=data.stimuli.split, sessions=sessions
        ).trial_responses

    scored, pooled = prepared(drifted), np.sqrt(11 / 3)
    for session in (0, 1):
        own = scored[sessions == session]
        gains = own.std(axis=0) / clean[sessions == session].std(axis=0)
        np.testing.assert_allclose(gains, gains[:, :1].repeat(3, axis=1), rtol=1e-4)
        np.testing.assert_allclose(gains, 1 / pooled, rtol=0.15)
        np.testing.assert_allclose((own - own[:, :, :1]).mean(axis=0), [np.array([0, 10, 5]) / pooled] * 2, rtol=0.15)
    np.testing.assert_allclose(prepared(scored), scored, atol=1e-4)  # as each fold does
    is_test = data.trials.stimulus.isin(data.test).to_numpy()
    np.testing.assert_array_equal(prepared(drifted + 9 * is_test[:, None, None])[~is_test], scored[~is_test])


def test_nuisances_and_artefacts(data):
    pupil = np.random.default_rng(0).normal(size=len(data.trials))
    values = data.trial_responses + pupil[:, None, None] * [3, 0, -3]
    given = {"shown": data.trials.stimulus, "split": data.stimuli.split, "trials": pd.DataFrame({"pupil": pupil})}
    run = ne.fit(ne.Dataset.from_arrays(data.images, values, **given), "ridge", nuisances="pupil", **NETWORK).run
    np.testing.assert_allclose(run.responses, data.responses[data.test], atol=0.4)
    values[np.flatnonzero(data.trials.stimulus == 0)[0], 4, 1] = 1e4
    responses, count = ne.Dataset.from_arrays(data.images, values, **given).without_artefacts()
    assert count == 1 and responses.shape == (80, 6, 3) and abs(responses[0, 4, 1]) < 5


def test_folders(cli, data, timed_folder, tmp_path):
    cli("prepare", "folder", timed_folder, "--out", tmp_path / "data.h5")
    assert "from -0.1 to 0.2 s" in cli("info", tmp_path / "data.h5")
    np.testing.assert_array_equal(ne.load_dataset(tmp_path / "data.h5").trial_responses, data.trial_responses)
    for text, cause in [("0\n0.2\n0.1", "0.1 comes after 0.2"), ("0\n0\n1", "twice"), ("0\n1", "has 2 times")]:
        (timed_folder / "times.csv").write_text(f"time\n{text}")
        cli("info", timed_folder, fails=cause)
    (timed_folder / "times.csv").unlink()
    assert ne.load_dataset(timed_folder).times.tolist() == [0, 1, 2]

    (timed_folder / "responses.npy").unlink()
    io.savemat(timed_folder / "responses.mat", {"data": data.trial_responses.transpose(1, 2, 0), "times": TIMES})
    with pytest.warns(ne.NeuralEncodingWarning, match="as voxels x times x trials"):
        found = ne.load_dataset(timed_folder)
    assert found.times.tolist() == TIMES
    np.testing.assert_array_equal(found.trial_responses, data.trial_responses)

    (timed_folder / "responses.mat").unlink()
    names = pd.read_csv(timed_folder / "trials.csv").image.to_numpy(str)
    order = np.argsort(names, kind="stable")
    np.savez(timed_folder / "responses.npz", responses=data.trial_responses[order], image=names[order])
    np.testing.assert_array_equal(ne.load_dataset(timed_folder).trial_responses, data.trial_responses)


def test_compare_is_by_time_with_one_correction(data, model):
    other = ne.fit(data, "ridge", **NETWORK).run
    table = ne.compare({"a": model, "b": other})
    assert list(zip(table.roi, table.time)) == [(roi, time) for roi in ("early", "late", "all") for time in TIMES]
    alone = ne.compare({"a": model.run.at(0.2), "b": other.at(0.2)})
    np.testing.assert_allclose(table.query("time == 0.2")[["difference", "p"]], alone[["difference", "p"]])
    np.testing.assert_allclose(table.q, stats.false_discovery_control(table.p))
    with pytest.raises(ValueError, match="no time in common"):
        ne.compare({"a": model, "b": other.at(0.2)})


def test_summaries_and_evaluation(data, model):
    summary = ne.roi_summary(model.run.scores).set_index(["roi", "time"])
    assert summary.pcc["all", 0.08] == pytest.approx(model.run.at(0.08).scores.pcc.mean())
    assert summary.voxels["all"].tolist() == [6] * 3 and len(significance(model.run, 99)) == 18
    pd.testing.assert_frame_equal(ne.evaluate(model, data), model.run.scores, atol=2e-3)
    with pytest.raises(ValueError, match="times must be the same"):
        ne.evaluate(model, replace(data, times=data.times + 1))


def test_folds_curves_and_subjects(data, tmp_path):
    run = ne.cross_validate(ne.Model(Spots(image_size=32)), data, 2, tmp_path / "folds")
    np.testing.assert_array_equal(ne.read_run(tmp_path / "folds").responses, data.responses)
    assert run.scores.time.tolist() == TIMES * 6
    curve = ne.learning_curve(data, "ridge", images=[50], repeats=[3], features=Spots(image_size=32))
    assert sorted(curve.time) == sorted(TIMES * 3) and len(ne.plot_learning_curve(curve).axes) == 3

    both = ne.combine({"a": data, "b": data.select_rois("late")})
    np.testing.assert_array_equal(both.responses[:, 6:], data.responses[:, 3:])
    with pytest.raises(ValueError, match="same times"):
        ne.combine({"a": data, "b": data.at(0.2)})


def test_donors_lend_their_reliable_times(data, tmp_path):
    donor = ne.simulate(80, 3, rois={"early": "position"}, times=TIMES, image_size=32, noise=0.2, seed=1)
    np.testing.assert_array_equal(Donor.of(donor).responses, donor.responses[:, :, 1])
    ne.fit(donor, "ridge", out=tmp_path / "donor", **NETWORK)
    ne.fit(data, "stack", members="ridge", borrow=[donor, tmp_path / "donor"], out=tmp_path / "run", **NETWORK)
    assert '"chosen":[1,4,7]' in "".join((tmp_path / "run/parts.json").read_text().split())
    model = ne.load_model(tmp_path / "run")
    np.testing.assert_allclose(model.predict(data.images[data.test]), model.run.predictions, atol=5e-3)


def test_experiments_take_a_time(data, model):
    images = data.images[:4]
    expected = model.predict(images)[:, 3:, 2].mean(axis=1)
    ranking = ne.rank_images(model, images, "late", time=0.2).sort_values("row")
    np.testing.assert_allclose(ranking.response, expected, atol=1e-5)
    contrast = ne.contrast_images(model, images[:2], images[2:], time=0.2).rois
    assert contrast.difference[1] == pytest.approx(expected[:2].mean() - expected[2:].mean(), abs=1e-4)
    made = ne.synthesise_images(model, "late", steps=1, time=0.2)
    np.testing.assert_allclose(made.responses, model.predict(made.images)[:, 3:, 2].mean(axis=1), atol=5e-3)
    alone = ne.fit(data.at(0.2), "rf-ridge", **NETWORK)
    np.testing.assert_allclose(model.receptive_fields(0.2), alone.receptive_fields(), atol=1e-3)
    pd.testing.assert_frame_equal(ne.map_fields(model, None, 1, time=0.2), ne.map_fields(alone, None, 1), atol=0.05)
    np.testing.assert_allclose(voxel_results(model.run, time=0.2).pcc, alone.run.scores.pcc, atol=2e-3)
    for call in (ne.rank_images, ne.attribute_pixels, ne.map_fields):
        with pytest.raises(ValueError, match=r"choose a time from -0\.1 to 0\.2 s"):
            call(model, images)


def test_the_limit_counts_columns(data, monkeypatch):
    monkeypatch.setattr(posing, "MAX_VOXELS", 17)
    with pytest.raises(ValueError, match="6 voxels x 3 times"):
        ne.fit(data, "ridge", **NETWORK)


def test_a_study_keeps_every_time(cli, data, tmp_path):
    data.save(tmp_path / "data.h5")
    settings = 'backbone = "test_resnet"\npretrained = false\nimage_size = 32'
    (tmp_path / "study.toml").write_text(f'datasets = ["data.h5"]\nmodels = ["ridge"]\n[settings]\n{settings}')
    cli("study", tmp_path / "study.toml", "--out", tmp_path / "study")
    every, best = (pd.read_csv(tmp_path / f"study/{name}.csv") for name in ("scores_in_time", "scores"))
    every = every.set_index(["roi", "time"]).pcc
    np.testing.assert_allclose(best.pcc[:2], [every["early", 0.08], every["late", 0.2]], atol=1e-6)
