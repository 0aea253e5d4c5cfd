"""The estimators under scikit-learn's checks and tools, and banded ridge against planted truths and himalaya."""

import subprocess
import sys

import numpy as np
import pytest
from banded_ridge import himalaya_predictions, simulated
from himalaya.backend import set_backend
from himalaya.kernel_ridge import WeightedKernelRidge
from himalaya.scoring import r2_score_split
from sklearn.base import clone
from sklearn.linear_model import Ridge as PlainRidge
from sklearn.model_selection import GroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from neural_encoding.metrics import pcc
from neural_encoding.solvers.estimators import BandedRidge, Ridge, Romp


@pytest.mark.parametrize("estimator", [Ridge(), BandedRidge(), Romp()], ids=str)
def test_scikit_learns_checks(estimator):
    check_estimator(estimator, on_skip=None)


@pytest.mark.parametrize("estimator", [Ridge([0.1, 10]), BandedRidge([2, 4]), Romp(3)], ids=str)
def test_pipelines_are_scored_on_the_measured_responses(estimator):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 6))
    responses = features[:, :3] + 0.1 * rng.normal(size=(90, 3))
    responses[::4, 0] = np.nan
    assert cross_val_score(make_pipeline(StandardScaler(), clone(estimator)), features, responses, cv=3).min() > 0.95


def test_the_solvers_load_without_scikit_learn():
    modules = ", ".join(f"neural_encoding.solvers.{name}" for name in ("banded_ridge", "ridge", "romp", "field_ridge"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'sklearn' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("widths", "scales", "useful"),
    [
        ([8, 3000], [1, 30], [0]),
        ([3000, 8], [1, 30], [1]),
        ([8, 500, 5], [1e-6, 1e6, 1], [0, 2]),
        ([300, 4, 40, 4, 1, 300], [30, 1, 5, 0.01, 1, 1], [1, 3, 4]),
    ],
)
def test_useless_spaces_cost_little(widths, scales, useful):
    rng = np.random.default_rng(0)
    spaces = [rng.normal(size=(900, width)) for width in widths]
    signal = sum(spaces[j] @ rng.normal(size=(widths[j], 20)) for j in useful)
    responses = signal / signal.std(axis=0) + rng.normal(size=signal.shape)
    spaces = [(x + 2) * scale for x, scale in zip(spaces, scales)]
    predictions = BandedRidge().fit([x[:400] for x in spaces], responses[:400]).predict([x[400:] for x in spaces])
    assert pcc(responses[400:], predictions).mean() > pcc(responses[400:], signal[400:]).mean() - 0.02


def test_a_wide_space_is_as_good_beside_a_large_useless_one_as_alone():
    [wide], responses = simulated(600, [3000], 20)
    useless = 30 * np.random.default_rng(1).normal(size=(600, 8))
    both = BandedRidge().fit([useless[:300], wide[:300]], responses[:300]).predict([useless[300:], wide[300:]])
    alone = Ridge().fit(wide[:300], responses[:300]).predict(wide[300:])
    assert pcc(responses[300:], both).mean() > pcc(responses[300:], alone).mean() - 0.01


def test_banded_ridge_agrees_with_himalaya():
    spaces, responses = simulated(500, [5, 60, 300], 60)
    spaces, responses = [x - x[:200].mean(axis=0) for x in spaces], responses - responses[:200].mean(axis=0)
    train, test = [x[:200] for x in spaces], [x[200:] for x in spaces]
    ours = BandedRidge().fit(train, responses[:200])
    theirs = himalaya_predictions(train, responses[:200], test)
    assert pcc(responses[200:], ours.predict(test)).mean() > pcc(responses[200:], theirs).mean()

    set_backend("numpy")
    exact = {"max_iter": 300, "tol": 1e-9}
    same = WeightedKernelRidge(1, -np.log(ours.alpha.clip(max=1e30)), "precomputed", solver_params=exact)
    same.fit(np.stack([x @ x.T for x in train], dtype=float), responses[:200].astype(float))
    parts = same.predict(np.stack([z @ x.T for x, z in zip(train, test)], dtype=float), split=True)
    np.testing.assert_allclose(ours.predict_spaces(test), parts, atol=1e-2)
    shares = r2_score_split(responses[200:] - responses[200:].mean(axis=0), parts - parts.mean(axis=1, keepdims=True))
    np.testing.assert_allclose(ours.split_r2(test, responses[200:]), shares, atol=1e-3)


@pytest.mark.parametrize("group_size", [1, 3, 20])
def test_banded_ridge_leaves_out_groups_and_gaps_as_by_refitting(group_size):
    spaces, responses = simulated(60, [3, 80], 6)
    features, groups = np.hstack(spaces) + 1.0, np.arange(60) // group_size
    responses[:15, 1], responses[:, 2], responses[:, 3] = np.nan, np.nan, 7
    banded = BandedRidge([3, 80]).fit(features, responses, groups)
    assert np.isnan(banded.predict(features)[:, 2]).all() and (banded.predict(features)[:, 3] == 7).all()
    for voxel in (0, 1, 4):
        rows = ~np.isnan(responses[:, voxel])
        x, y = features / banded.alpha[:, voxel].repeat([3, 80]) ** 0.5, responses[rows, voxel]
        folds = GroupKFold(len(set(groups[rows])))
        held_out = cross_val_predict(PlainRidge(1), x[rows], y, groups=groups[rows], cv=folds)
        np.testing.assert_allclose(banded.held_out[rows, voxel], held_out, atol=1e-4)
        expected = PlainRidge(1).fit(x[rows], y).predict(x)
        np.testing.assert_allclose(banded.predict(features)[:, voxel], expected, atol=1e-4)
        alone = BandedRidge([3, 80]).fit(features, responses[:, voxel], groups)
        np.testing.assert_allclose(alone.held_out, banded.held_out[:, voxel], atol=1e-8)


def test_twins_do_not_choose_a_space_that_only_tells_them_from_others():
    rng, pairs = np.random.default_rng(0), np.arange(200) // 2
    useful, identity = rng.normal(size=(500, 4)), rng.normal(size=(500, 300))
    signal = useful @ rng.normal(size=(4, 10))
    responses = signal + signal.std(axis=0) * rng.normal(size=signal.shape)
    banded = BandedRidge().fit([useful[pairs], identity[pairs]], responses[pairs], groups=pairs)
    assert pcc(signal[100:], banded.predict([useful[100:], identity[100:]])).mean() > 0.95
    assert pcc(responses[pairs], banded.held_out).mean() < 0.75


def test_banded_ridge_with_scattered_gaps_and_a_constant_space():
    spaces, responses = simulated(500, [5, 100], 60)
    features = np.hstack([*spaces, np.full((500, 2), 0.1)])
    gappy = np.where(np.random.default_rng(0).random((150, 60)) < 0.3, np.nan, responses[:150])
    together = BandedRidge([5, 100, 2]).fit(features[:150], gappy)
    alone = [BandedRidge([5, 100, 2]).fit(features[:150], y).predict(features[150:]) for y in gappy.T[:20]]
    scores = [
        pcc(responses[150:, :20], p).mean() for p in (together.predict(features[150:])[:, :20], np.array(alone).T)
    ]
    assert scores[0] > scores[1] - 0.01
    assert not together.weights[-2:].any()
