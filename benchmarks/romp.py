"""ROMP beside scikit-learn's OMP with a precomputed Gram matrix, at the same mean support size, on simulated data."""

from functools import partial

import numpy as np
import torch
import typer
from measuring import seconds, show
from sklearn.linear_model import OrthogonalMatchingPursuit

from neural_encoding.metrics import pcc
from neural_encoding.solvers.estimators import Romp


def main(n_images: int = 4803, n_features: int = 512, n_voxels: int = 1685) -> None:
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(n_images + 200, n_features)) + rng.normal(size=(n_images + 200, 1))).astype(np.float32)
    signal = features @ rng.normal(size=(n_features, n_voxels)) ** 3
    responses = (signal / signal.std(axis=0) + rng.normal(size=signal.shape)).astype(np.float32)
    rows = []
    for sparsity in (5, 16, 40):
        romp = Romp(sparsity, "cpu")
        ours = seconds(partial(romp.fit, features[200:], responses[200:]), 3)
        support = round(np.count_nonzero(romp.weights) / n_voxels)
        omp = OrthogonalMatchingPursuit(n_nonzero_coefs=support, precompute=True)
        theirs = seconds(partial(omp.fit, features[200:], responses[200:]), 3)
        row = {"sparsity": sparsity, "support": support, "ROMP, s": ours, "OMP, s": theirs, "ratio": theirs / ours}
        for name, model in {"ROMP": romp, "OMP": omp}.items():
            row[f"{name}, held-out r"] = float(pcc(responses[:200], model.predict(features[:200])).mean())
        rows.append(row)
    show(f"{n_images} x {n_features} -> {n_voxels} simulated voxels, {torch.get_num_threads()} threads", rows)


if __name__ == "__main__":
    typer.run(main)
