"""A whole cortex through the command line, under --memory: from a folder to a run and its report.

    python benchmarks/whole_cortex.py [--model ridge] [--memory 3] [-- more options of fit]

It needs 40 GB of disk at its default size. The images are simulated, and each vertex is a simulated voxel with noise of
its own, so the best possible r is known.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from measuring import show, watched
from PIL import Image

import neural_encoding as ne


def write_folder(folder: Path, n_images: int, n_vertices: int) -> None:
    few, rng = ne.simulate(n_images, 40, repeats=1, noise=0), np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    for name, image in zip(few.stimuli.image, few.images):
        Image.fromarray(image).save(folder / "images" / f"{name}.png")
    pd.DataFrame({"image": few.stimuli.image + ".png"}).to_csv(folder / "trials.csv", index=False)
    responses = np.lib.format.open_memmap(folder / "responses.npy", "w+", np.float32, (n_images, n_vertices))
    for row, signal in zip(responses, few.responses):
        row[:] = np.resize(signal, n_vertices) + rng.standard_normal(n_vertices, np.float32)


def command(*arguments: object) -> dict[str, object]:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "neural_encoding", *map(str, arguments)]) as process:
        status, memory = watched(process.pid, process.wait)
    if status:
        sys.exit(status)
    return {"command": arguments[0], "seconds": round(time.perf_counter() - started), "GB": memory}


def main(
    more: Annotated[list[str] | None, typer.Argument()] = None,
    model: str = "ridge",
    memory: float = 3,
    n_images: int = 3000,
    n_vertices: int = 327_684,
) -> None:
    with TemporaryDirectory() as name:
        os.environ["NEURAL_ENCODING_CACHE"] = f"{name}/cache"
        write_folder(folder := Path(name, "recording"), n_images, n_vertices)
        run = Path(name, "run")
        fit = ["fit", f"{name}/data.h5", "--model", model, "--memory", memory, "--out", run, *(more or [])]
        rows = [command("prepare", "folder", folder, "--out", f"{name}/data.h5")]
        (folder / "responses.npy").unlink()
        command(*fit, "--dry-run")
        rows += [command(*fit), command("report", run, "--out", f"{name}/report")]
        size, r = sum(file.stat().st_size for file in run.iterdir()), pd.read_csv(run / "scores.csv").pcc
    show(f"{model}, {n_images} images x {n_vertices} vertices (simulated), --memory {memory:g}", rows)
    print(f"The run takes {size / 1e9:.1f} GB. Test r: mean {r.mean():.3f}, least {r.min():.3f}, of a possible 0.707")


if __name__ == "__main__":
    typer.run(main)
