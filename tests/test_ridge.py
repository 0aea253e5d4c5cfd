"""Groups and missing responses in every regression, against plain refits and fits to the measured images alone."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge as PlainRidge
from sklearn.linear_model import RidgeCV

import neural_encoding as ne
from neural_encoding.metrics import pcc
from neural_encoding.nets.grid import grid_positions
from neural_encoding.solvers import field_ridge
from neural_encoding.solvers.field_ridge import field_bases, fit_fields
from neural_encoding.solvers.field_search import search_fields

FIELDS = torch.tensor([[0, 0, 9.0], [-0.25, 0.25, 0.15], [0.25, 0.25, 0.15], [0.25, -0.25, 0.15]])


def refitted(features, responses, groups, alpha):
    held_out = np.empty_like(responses)
    for group in np.unique(groups):
        out = groups == group
        held_out[out] = PlainRidge(alpha).fit(features[~out], responses[~out]).predict(features[out])
    return held_out


def planted(rng, n_images, n_features, n_voxels, noise):
    features = rng.normal(size=(n_images, n_features)) / np.arange(1, n_features + 1) ** 0.5
    signal = features @ rng.normal(size=(n_features, n_voxels))
    signal /= signal.std(axis=0)
    return features + 1, signal, 3 + signal + noise * rng.normal(size=signal.shape)


def with_gaps(rng, responses, kind):
    missing = rng.random(responses.shape) < {"sessions": 0, "artefacts": 0.01, "both": 0.01, "scattered": 0.4}[kind]
    if kind in ("sessions", "both"):
        missing |= rng.integers(3, size=(len(responses), 1)) == np.arange(responses.shape[1]) % 4
    return np.where(missing, np.nan, responses)


@given(st.integers(0, 2**32), st.sampled_from([3, 25, 39, 90]), st.sampled_from([2, 5, 25]), st.booleans())
def test_groups_are_left_out_as_by_refitting(seed, n_features, n_groups, has_gap):
    rng, alphas = np.random.default_rng(seed), [0.1, 3, 100]
    features, _, responses = planted(rng, 40, n_features, 2, 0.7)
    groups, kept = rng.permutation(np.r_[0, 1, rng.integers(n_groups, size=38)]), np.arange(40) >= 4 * has_gap
    ridge = ne.Ridge(alphas).fit(features, np.where(kept[:, None], responses, np.nan), groups=groups.astype(str))
    tried = np.array([refitted(features[kept], responses[kept], groups[kept], alpha) for alpha in alphas])
    best = ((tried - responses[kept]) ** 2).sum(axis=1).argmin(axis=0)
    np.testing.assert_allclose(ridge.held_out[kept], tried[best, :, [0, 1]].T, atol=1e-6)


def test_the_walk_over_penalties_is_not_misled_by_groups():
    rng, groups, alphas = np.random.default_rng(0), np.arange(900) // 3, np.logspace(-3, 4, 15)
    features, _, responses = (part[groups] for part in planted(rng, 300, 400, 20, 1))
    features = features + 0.01 * rng.normal(size=features.shape)
    ridge = ne.Ridge(alphas).fit(features, responses, groups=groups)
    each = [ne.Ridge([alpha]).fit(features, responses, groups=groups).held_out for alpha in alphas]
    np.testing.assert_allclose(ridge.alpha, alphas[((np.array(each) - responses) ** 2).sum(axis=1).argmin(axis=0)])


@pytest.mark.parametrize("n_features", [250, 700, 1500])
@pytest.mark.parametrize("unevenness", [0, 0.3, 1])
def test_the_walk_skips_no_step_that_would_gain(n_features, unevenness):
    """Images of uneven size have uneven leverages, which is where the estimate is at its worst."""
    rng, alphas = np.random.default_rng(0), np.logspace(-1, 4, 11)
    features, signal, responses = planted(rng, 1100, n_features, 300, np.logspace(-1, 0.7, 300))
    sizes = np.exp(unevenness * rng.normal(size=(1100, 1)))
    features, responses = (features - 1) * sizes, responses + signal * (sizes - 1)
    errors = RidgeCV(alphas, alpha_per_target=True, store_cv_results=True).fit(features, responses).cv_results_.sum(0)
    found = ((ne.Ridge(alphas).fit(features, responses).held_out - responses) ** 2).sum(axis=0)
    step = np.abs(errors / found[:, None] - 1).argmin(axis=1)
    for neighbour in (step - 1, step, step + 1):
        assert (found <= errors[np.arange(300), neighbour.clip(0, 10)] * (1 + 1e-5)).all()
    np.testing.assert_allclose(found, errors[np.arange(300), step], rtol=1e-6)


@pytest.mark.parametrize("n_features", [60, 400])
@pytest.mark.parametrize("kind", ["sessions", "artefacts", "both", "scattered"])
@pytest.mark.parametrize("group_size", [1, 4])
def test_ridge_fits_the_measured_images(kind, n_features, group_size):
    rng, groups = np.random.default_rng(0), np.arange(200) // group_size
    features, signal, responses = planted(rng, 700, n_features, 400 if kind == "scattered" else 24, 0.4)
    responses = with_gaps(rng, responses[:200], kind)
    ridge, losses, ratios = ne.Ridge(np.logspace(-1, 2, 6)).fit(features[:200], responses, groups=groups), [], []
    for voxel in range(24):
        rows = np.flatnonzero(~np.isnan(responses[:, voxel]))
        x, y, found = features[rows], responses[rows, voxel], ridge.predict(features[200:])[:, voxel]
        np.testing.assert_allclose(found, PlainRidge(ridge.alpha[voxel]).fit(x, y).predict(features[200:]), atol=1e-4)
        alone = ne.Ridge(np.logspace(-1, 2, 6)).fit(x, y, groups=groups[rows])
        losses.append(np.corrcoef([signal[200:, voxel], alone.predict(features[200:]), found])[0, 1:] @ [1, -1])
        ratios.append(np.std(ridge.held_out[rows, voxel] - y) / np.std(alone.held_out - y))
    assert np.mean(losses) < 0.002
    np.testing.assert_allclose(np.mean(ratios), 1, atol={"sessions": 1e-9, "scattered": 0.02}.get(kind, 0.002))


@pytest.mark.parametrize("kind", ["sessions", "artefacts"])
def test_a_voxel_with_gaps_is_the_same_alone(kind):
    rng = np.random.default_rng(0)
    features, _, responses = planted(rng, 200, 50, 300, 1)
    responses = with_gaps(rng, responses, kind)
    together = ne.Ridge().fit(features, responses)
    for voxel in range(4):
        np.testing.assert_allclose(ne.Ridge().fit(features, responses[:, voxel]).held_out, together.held_out[:, voxel])


def planted_fields(rng, n_images, n_voxels):
    maps = torch.from_numpy(rng.normal(size=(n_images, 16, 10))).float()
    pools = torch.exp(-torch.cdist(FIELDS[:, :2], grid_positions(4)).square() / (2 * FIELDS[:, 2:] ** 2))
    pooled = torch.einsum("fp,npc->fnc", pools, maps)
    signal = (pooled[np.arange(n_voxels) % 4].numpy() * rng.normal(size=(n_voxels, 1, 10))).sum(axis=2).T
    return maps, pooled, signal / signal.std(axis=0)


def test_screened_fields_are_those_of_the_full_search(monkeypatch):
    rng = np.random.default_rng(0)
    maps, _, signal = planted_fields(rng, 2600, 24)
    responses = torch.from_numpy(with_gaps(rng, signal + rng.normal(size=signal.shape), "both")).float()
    maps = (maps - maps.mean(dim=0)) / 160**0.5
    fields = field_bases(maps, grid_positions(4), torch.cat([FIELDS, FIELDS[1:] * torch.tensor([-1, -1, 2])]), 160)
    monkeypatch.setattr(field_ridge, "SCREEN_FEATURES", 30)
    screened, alone = fit_fields(maps, responses, fields), fit_fields(maps, responses[:, 3:4], fields)
    monkeypatch.setattr(field_ridge, "SCREEN_IMAGES", 2600)
    torch.testing.assert_close(screened.held_out, fit_fields(maps, responses, fields).held_out, atol=5e-3, rtol=0)
    torch.testing.assert_close(screened.held_out[:, 3:4], alone.held_out, atol=5e-3, rtol=0)


def test_fields_are_chosen_without_the_images_group():
    rng, pairs = np.random.default_rng(0), np.arange(120) // 2
    maps, noise = planted_fields(rng, 60, 1)[0][pairs], torch.from_numpy(rng.normal(size=(60, 30))).float()[pairs]
    maps = (maps - maps.mean(dim=0)) / 160**0.5
    fields = field_bases(maps, grid_positions(4), FIELDS, 160)
    alone, together = (fit_fields(maps, noise, fields, groups) for groups in (None, pairs))
    assert (alone.held_out - noise).square().mean() < 0.1
    assert (together.held_out - noise).square().mean() > 0.85


@pytest.mark.parametrize("kind", ["sessions", "both", "scattered"])
@pytest.mark.parametrize("solver", ["field ridge", "gaussian"])
def test_field_solvers_fit_the_measured_images(solver, kind):
    rng = np.random.default_rng(0)
    maps, pooled, signal = planted_fields(rng, 550, 40)
    responses = torch.tensor(with_gaps(rng, 1 + signal[:150] + 0.3 * rng.normal(size=(150, 40)), kind)).float()

    def predictions(rows, y):
        if solver == "gaussian":
            count = int((rows < 120).sum())
            fit = search_fields(pooled[:, rows], y[:count], y[count:], [0.1, 1, 10, 100])
            return (pooled[fit.field, 150:] @ fit.weight[:, :, None])[:, :, 0].T + fit.bias
        scaled = (maps - maps[rows].mean(dim=0)) / 160**0.5
        fit = fit_fields(scaled[rows], y, field_bases(scaled[rows], grid_positions(4), FIELDS, 160))
        return fit.weights(scaled[150:]) + fit.intercept

    measured = [(~responses[:, voxel].isnan()).nonzero()[:, 0] for voxel in range(12)]
    alone = torch.cat([predictions(rows, responses[rows, v, None]) for v, rows in enumerate(measured)], dim=1)
    together = predictions(torch.arange(150), responses)[:, :12]
    errors = [((found.numpy() - 1 - signal[150:, :12]) ** 2).mean() for found in (alone, together)]
    assert errors[1] < 1.05 * errors[0] + 0.001


def test_a_voxel_measured_on_no_validation_image_finds_its_field():
    _, pooled, signal = planted_fields(np.random.default_rng(0), 150, 4)
    responses = torch.tensor(signal).float()
    responses[120:] = torch.nan
    assert search_fields(pooled, responses[:120], responses[120:], [0.1, 100]).field.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["ridge", "rf-ridge"])
def test_models_fit_without_a_session_and_leave_out_groups(name):
    settings = {"backbone": "test_resnet", "pretrained": False, "image_size": 32}
    data = ne.simulate(180, 3, image_size=32, noise=0.3, n_test=60)
    images, responses, split = data.images.resized(32), data.responses.copy(), data.stimuli.split.to_numpy()
    lost = data.train[::3]
    kept, responses[lost] = np.setdiff1d(np.arange(len(images)), lost), np.nan
    whole = ne.fit(ne.Dataset.from_arrays(images, responses, split=split), name, **settings)
    alone = ne.fit(ne.Dataset.from_arrays(images[kept], responses[kept], split=split[kept]), name, **settings)
    assert whole.run.scores.pcc.mean() > alone.run.scores.pcc.mean() - 0.01

    rng, pairs = np.random.default_rng(0), np.arange(120) // 2
    twins = (images[pairs] // 2 + rng.integers(2, size=images[pairs].shape)).astype(np.uint8)
    noise = rng.normal(size=(60, 20))[pairs]
    stimuli = pd.DataFrame({"group": pairs, "split": ["train"] * 100 + ["test"] * 20})
    data = ne.Dataset.from_arrays(twins, noise, stimuli=stimuli)
    fitted = ne.fit(data, name, **settings).predict(data.images[data.train])
    assert np.median(pcc(noise[:100], fitted)) < 0.8  # twins that chose each other's penalties would be interpolated


def test_a_few_twins_are_left_out_together_by_the_quick_search():
    rng = np.random.default_rng(0)
    twins = np.r_[np.arange(596), np.arange(4)]
    features = rng.normal(size=(596, 700))[twins]
    responses = (
        features[:, :20] @ rng.normal(size=(20, 30)) + (np.logspace(0, 1.3, 30) * rng.normal(size=(596, 30)))[twins]
    )
    alphas = np.logspace(-1, 5, 13)
    quick = ne.Ridge(alphas).fit(features, responses, groups=twins)
    each = [ne.Ridge([alpha]).fit(features, responses, groups=twins).held_out for alpha in alphas]
    errors = [np.linalg.norm(held_out - responses, axis=0) for held_out in (quick.held_out, *each)]
    np.testing.assert_allclose(errors[0], np.min(errors[1:], axis=0), rtol=1e-3)
    without = ne.Ridge([quick.alpha[0]]).fit(features[twins != 0], responses[twins != 0, 0])
    assert quick.held_out[0, 0] == pytest.approx(without.predict(features[:1])[0], abs=1e-3)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_held_out_r_that_chooses_layers_is_near_zero_for_noise(grouped):
    rng = np.random.default_rng(0)
    data = ne.simulate(300, 100, image_size=32)
    stimuli = pd.DataFrame({"group": np.arange(300) // 5}) if grouped else None
    noise = rng.normal(size=data.responses.shape).astype(np.float32)
    data = ne.Dataset.from_arrays(data.images, noise, stimuli=stimuli)
    [by_roi] = ne.fit(data, "ridge", features=rng.normal(size=(300, 8))).facts["held_out_pcc"].values()
    assert abs(np.mean([*by_roi.values()])) < 0.1
