"""ROMP against its steps written plainly for one voxel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neural_encoding.solvers.estimators import Romp


def plain_romp(features, responses, sparsity):
    features, responses = features[~np.isnan(responses)], responses[~np.isnan(responses)]
    lengths = np.linalg.norm(features - features.mean(axis=0), axis=0)
    x, y = (features - features.mean(axis=0)) / lengths, responses - responses.mean()
    support, residual, weights = [], y, np.zeros(x.shape[1])
    for _ in range(sparsity):
        u = np.abs(x.T @ residual)
        top = [j for j in np.argsort(-u) if j not in support and u[j] > 1e-6 * np.linalg.norm(y)][:sparsity]
        if not top or len(support) >= 2 * sparsity:
            break
        support += max(([j for j in top if u[i] / 2 <= u[j] <= u[i]] for i in top), key=lambda w: (u[w] ** 2).sum())
        weights[support] = np.linalg.lstsq(x[:, support], y)[0]
        residual = y - x @ weights
    return np.r_[weights / lengths, responses.mean() - features.mean(axis=0) @ (weights / lengths)]


@given(st.integers(0, 2**32), st.sampled_from([1, 7, 40, 300]), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_equals_the_plain_version(seed, n_features, n_voxels, sparsity, has_gaps):
    rng = np.random.default_rng(seed)
    features = (rng.normal(2, 1, (80, n_features)) + rng.normal(size=(80, 1))) * rng.uniform(0.2, 5, n_features)
    responses = features @ rng.normal(size=(n_features, n_voxels)) ** 5 + rng.normal(size=(80, n_voxels))
    if has_gaps:
        responses[:9, ::2], responses[5::7, ::3] = np.nan, np.nan
    before = features.copy(), responses.copy()
    romp = Romp(sparsity).fit(features, responses)
    expected = np.column_stack([plain_romp(features, voxel, sparsity) for voxel in responses.T])
    np.testing.assert_array_equal(romp.weights != 0, expected[:-1] != 0)
    np.testing.assert_allclose(np.vstack([romp.weights, romp.intercept]), expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_equal((features, responses), before)


def test_noisy_supports_are_recovered_across_blocks_of_voxels():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 4000)).astype(np.float32)
    planted = np.sort([rng.choice(4000, 4, replace=False) for _ in range(600)])
    weights = Romp(4).fit(features, features[:, planted].sum(axis=2) + rng.normal(0, 0.3, (300, 600))).weights
    np.testing.assert_array_equal(np.sort(np.argsort(-np.abs(weights.T))[:, :4]), planted)


@pytest.mark.parametrize("n_images", [1, 2, 6])
def test_a_sparsity_beyond_the_images_interpolates(n_images):
    rng = np.random.default_rng(0)
    features, responses = rng.normal(size=(n_images, 30)), rng.integers(9, size=(n_images, 3))
    np.testing.assert_allclose(Romp(10**9).fit(features, responses).predict(features), responses, atol=1e-4)


def test_columns_collinear_up_to_rounding_predict_new_images():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(200, 5))
    features = (sources @ rng.normal(size=(5, 60))).astype(np.float32)
    romp = Romp(15).fit(features[:150], sources[:150] + rng.normal(0, 0.1, (150, 5)))
    np.testing.assert_allclose(romp.predict(features[150:]), sources[150:], atol=0.1)
