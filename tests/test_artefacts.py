"""A few wild trials cost nothing, and sound data are left alone."""

import warnings
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import neural_encoding as ne
from neural_encoding.models.posing import stimuli_of, targets_of

N_IMAGES = 600
COLOURS = np.random.default_rng(0).integers(256, size=(N_IMAGES, 3), dtype=np.uint8)
IMAGES = np.tile(COLOURS[:, None, None], (1, 2, 2, 1))
SPLIT = ["train"] * 500 + ["test"] * 100


def recording(repeats):
    rng, shown = np.random.default_rng(1), np.tile(np.arange(N_IMAGES), repeats)
    sound = stats.zscore(COLOURS @ rng.normal(size=(3, 6)))[shown] + rng.normal(size=(len(shown), 6))
    spoiled = sound.copy()
    spoiled[7] += 60 * sound.std(axis=0)
    spoiled[123, :3] -= 60 * sound.std(axis=0)[:3]
    return shown, sound, spoiled


def pose(data):
    return targets_of(data, stimuli_of(data))


def score(data):
    """Of a straight line through the colours, fitted to what a model is given."""
    design, targets = np.c_[COLOURS, np.ones(N_IMAGES)], pose(data).targets.values.numpy()
    weights = np.linalg.lstsq(design[data.train], targets[data.train])[0]
    return stats.pearsonr(design[data.test] @ weights, data.responses[data.test]).statistic


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("n_sessions", [0, 1, 4, 20])
def test_artefacts_cost_nothing(repeats, n_sessions):
    shown, sound, spoiled = recording(repeats)
    layout = {"shown": shown, "split": SPLIT, "sessions": np.arange(len(shown)) % n_sessions if n_sessions else None}
    sound, spoiled = (ne.Dataset.from_arrays(IMAGES, trials, **layout) for trials in (sound, spoiled))
    with pytest.warns(UserWarning, match="Left out 9 values"):
        np.testing.assert_allclose(score(spoiled), score(sound), atol=0.01)
        np.testing.assert_allclose(pose(spoiled).units.sd, pose(sound).units.sd, rtol=0.02)
    np.testing.assert_allclose(spoiled.voxels.noise_ceiling, sound.voxels.noise_ceiling, atol=0.01)


def test_a_file_whose_sessions_were_scaled_by_artefacts_is_mended(tmp_path):
    shown, sound, spoiled = recording(1)
    sessions = shown % 4
    data = ne.Dataset.from_arrays(IMAGES, sound, split=SPLIT, sessions=sessions)
    for session in range(4):
        spoiled[sessions == session] = stats.zmap(spoiled[sessions == session], spoiled[session:500:4])
    replace(data, responses=np.float32(spoiled), trial_responses=np.float32(spoiled)).save(tmp_path / "data.h5")
    with h5py.File(tmp_path / "data.h5", "r+") as file:
        file.attrs.pop("artefacts_spared", None)
    with pytest.warns(UserWarning, match="artefacts"):
        np.testing.assert_allclose(score(ne.load_dataset(tmp_path / "data.h5")), score(data), atol=0.01)


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sets(st.integers(0, 5), min_size=1))
@pytest.mark.filterwarnings("ignore:Left out")
def test_targets_depend_on_no_test_trial_and_no_other_voxel(seed, voxels):
    trials, voxels = recording(1)[2], sorted(voxels)
    changed = trials.copy()
    changed[500:] = 100 * np.random.default_rng(seed).standard_cauchy((100, 6))
    layout = {"split": SPLIT, "sessions": np.arange(N_IMAGES) % 3, "meta": {"source": "test"}}
    whole, part = (ne.Dataset.from_arrays(IMAGES, values, **layout) for values in (trials, changed[:, voxels]))
    np.testing.assert_allclose(pose(part).targets.values, pose(whole).targets.values[:, voxels], atol=1e-5)


def assert_untouched(responses, shown, split):
    images = np.zeros((len(split), 1, 1, 3), np.uint8)
    data = ne.Dataset.from_arrays(images, responses, shown=shown, split=split)
    with warnings.catch_warnings(action="error"):
        targets, units, _ = pose(data)
    np.testing.assert_allclose(units(targets.values.nan_to_num())[data.train], data.responses[data.train], atol=1e-3)


def test_sparse_and_selective_neurons_keep_their_responses():
    rng = np.random.default_rng(0)
    rates = [np.full(N_IMAGES, 0.01), rng.gamma(0.1, 10, N_IMAGES), np.where(np.arange(N_IMAGES) % 40, 0.2, 40)]
    assert_untouched(rng.poisson(np.repeat(rates, 30, axis=0).T), np.arange(N_IMAGES), SPLIT)


def test_real_recordings_keep_their_responses(recordings):
    for path in recordings.rglob("trials.csv"):
        trials = pd.read_csv(path)
        split = list(trials.drop_duplicates("image").split)
        assert_untouched(np.load(path.with_name("responses.npy")), pd.factorize(trials.image)[0], split)
