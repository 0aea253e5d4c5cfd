"""Banded ridge beside himalaya's random search, on simulated voxels that each draw on the spaces in their own way."""

import time

import numpy as np
import typer
from himalaya.backend import set_backend
from himalaya.kernel_ridge import MultipleKernelRidgeCV
from measuring import seconds, show
from numpy.typing import NDArray

from neural_encoding.metrics import pcc
from neural_encoding.solvers.estimators import BandedRidge

Array = NDArray[np.float32]


def simulated(n_images: int, widths: list[int], n_voxels: int) -> tuple[list[Array], Array]:
    """Spaces with falling spectra and a total variance of 1, and voxels from clean to noisy."""
    rng, spaces = np.random.default_rng(0), []
    shares = rng.dirichlet([0.3] * len(widths), n_voxels).T
    responses = np.logspace(-0.3, 0.5, n_voxels) * rng.normal(size=(n_images, n_voxels))
    for width, share in zip(widths, shares):
        space = rng.standard_normal((n_images, width), np.float32) / np.arange(1, width + 1, dtype="f") ** 0.4
        spaces.append(space / space.var(axis=0).sum() ** 0.5)
        signal = space @ rng.standard_normal((width, n_voxels), np.float32)
        responses += signal / signal.std(axis=0) * share**0.5
    return spaces, responses.astype(np.float32)


def himalaya_predictions(spaces: list[Array], responses: Array, new: list[Array]) -> Array:
    """Random search with 20 draws and 5 folds, on the torch backend."""
    set_backend("torch")
    search = {"n_iter": 20, "alphas": np.logspace(-2, 3, 11), "n_targets_batch": 1000, "progress_bar": False}
    model = MultipleKernelRidgeCV("precomputed", solver="random_search", solver_params=search, cv=5, random_state=0)
    model.fit(np.stack([x @ x.T for x in spaces]), responses)
    return np.asarray(model.predict(np.stack([z @ x.T for x, z in zip(spaces, new)])))


def main(n_images: int = 2000, widths: str = "50,800,3000", n_voxels: int = 5000) -> None:
    spaces, responses = simulated(n_images + 500, [int(width) for width in widths.split(",")], n_voxels)
    train, test, rows = [x[500:] for x in spaces], [x[:500] for x in spaces], []
    ways = {
        "ne.BandedRidge": lambda: BandedRidge().fit(train, responses[500:]).predict(test),
        "himalaya MultipleKernelRidgeCV": lambda: himalaya_predictions(train, responses[500:], test),
    }
    for name, way in ways.items():
        found, started = list[Array](), time.process_time()
        wall = seconds(lambda: found.append(way()))  # noqa: B023
        r = float(pcc(responses[:500], found[0]).mean())
        rows.append((name, wall, time.process_time() - started, r))
    table = [
        {"solver": name, "seconds": wall, "CPU seconds": cpu, "times ours": wall / rows[0][1], "test r": f"{r:.4f}"}
        for name, wall, cpu, r in rows
    ]
    show(f"Banded ridge, {n_images} x ({widths}) -> {n_voxels}", table)


if __name__ == "__main__":
    typer.run(main)
