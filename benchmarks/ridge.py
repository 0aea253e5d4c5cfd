"""Ridge with a penalty per voxel, at the size of one NSD subject's seven ROIs, beside scikit-learn and himalaya."""

import numpy as np
import typer
from himalaya.ridge import RidgeCV as HimalayaRidgeCV
from measuring import seconds, show
from sklearn.linear_model import RidgeCV

from neural_encoding.solvers.estimators import Ridge


def main(n_images: int = 8859, n_features: int = 2048, n_voxels: int = 2485) -> None:
    rng, alphas = np.random.default_rng(0), np.logspace(-1, 6, 15)
    # Like a network's: correlated features with a falling spectrum, and voxels from clean to hopeless.
    sources = rng.standard_normal((n_images, n_features), np.float32) / np.arange(1, n_features + 1, dtype="f") ** 0.5
    features = np.maximum(sources @ rng.standard_normal((n_features, n_features), np.float32), 0)
    signal = features @ rng.standard_normal((n_features, n_voxels), np.float32)
    noise = np.logspace(-0.3, 1, n_voxels, dtype="f") * rng.standard_normal(signal.shape, np.float32)
    responses = signal / signal.std(axis=0) + noise

    ours, scikit = Ridge(alphas), RidgeCV(alphas, alpha_per_target=True)
    himalaya = HimalayaRidgeCV(alphas, fit_intercept=True, cv=5, solver_params={"n_targets_batch": 500})
    times = {
        "ne.Ridge": seconds(lambda: ours.fit(features, responses), 3),
        "scikit-learn RidgeCV": seconds(lambda: scikit.fit(features, responses)),
        "himalaya RidgeCV, 5 folds": seconds(lambda: himalaya.fit(features, responses)),
    }
    rows = [{"solver": name, "seconds": time, "times ours": time / times["ne.Ridge"]} for name, time in times.items()]
    show(f"Ridge, {n_images} x {n_features} -> {n_voxels}, 15 penalties", rows)
    print(f"The same penalty as scikit-learn for {np.isclose(ours.alpha, scikit.alpha_).mean():.1%} of the voxels")


if __name__ == "__main__":
    typer.run(main)
