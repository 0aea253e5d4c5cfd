"""Time, memory and run size of rf-ridge at NSD's size: 9,000 training images x 20,000 voxels, with ResNet-50."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer
from measuring import isolated, seconds, show

import neural_encoding as ne


def fit(folder: str, image_size: int) -> float:
    os.environ["NEURAL_ENCODING_CACHE"] = folder
    return seconds(lambda: ne.fit(f"{folder}/data.h5", "rf-ridge", image_size=image_size, out=f"{folder}/run"))


def main(n_images: int = 10000, n_voxels: int = 20000, image_size: int = 224) -> None:
    kinds = ("position", "colour", "shape", "category")
    with TemporaryDirectory() as folder:
        ne.simulate(n_images, n_voxels // 4, rois=dict(zip(kinds, kinds)), repeats=1, noise=1.5).save(
            f"{folder}/data.h5"
        )
        time, memory = isolated(fit, folder, image_size)
        run, size = ne.read_run(f"{folder}/run"), sum(file.stat().st_size for file in Path(folder, "run").iterdir())
    ceiling = float(np.mean((1 + run.voxels.true_noise_sd**2) ** -0.5))
    row = {"seconds": round(time), "GB": memory, "run, GB": size / 1e9, "mean test r": run.scores.pcc.mean()}
    show(f"rf-ridge, {n_images} images x {n_voxels} voxels (simulated)", [row | {"best possible r": ceiling}])


if __name__ == "__main__":
    typer.run(main)
