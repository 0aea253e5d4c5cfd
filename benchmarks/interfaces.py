"""Each feature through the command line and the library, with a cold and a warm cache, at 1 and 10 times a small size.

The data are simulated, and the backbone is ResNet-18 at 128 px. A command's time includes starting Python.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import typer
from measuring import seconds, show
from PIL import Image

import neural_encoding as ne
from neural_encoding.report.writing import write_report

SMALL = {"backbone": "resnet18.a1_in1k", "image_size": 128}
FITS: dict[str, dict[str, Any]] = {"ridge": SMALL, "rf-ridge": SMALL, "atten-rf": SMALL | {"epochs": 1, "width": 128}}


def python(*arguments: object) -> float:
    return seconds(lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True))


def command(*arguments: object) -> float:
    return python("-m", "neural_encoding", *arguments)


def time_features(folder: Path, n_images: int, n_voxels: int) -> list[dict[str, Any]]:
    data, own, rows = ne.simulate(n_images, n_voxels // 3, repeats=1), folder / "own", []
    (own / "images").mkdir(parents=True)
    for name, image in zip(data.stimuli.image, data.images):
        Image.fromarray(image).save(own / "images" / f"{name}.jpg")
    (data.stimuli.image + ".jpg").to_csv(own / "trials.csv", index=False)
    data.stimuli[["image"]].add(".jpg").assign(caption=[c[0] for c in data.captions]).to_csv(own / "captions.csv")
    np.save(own / "responses.npy", data.responses)

    def both(work: str, arguments: list[object], call: Callable[[], object], out: Path, cold: bool = False) -> None:
        times = []
        for measure in (lambda: command(*arguments, "--out", out), lambda: seconds(call)):
            if cold:
                os.environ["NEURAL_ENCODING_CACHE"] = mkdtemp(dir=folder)
            times.append(measure())
        rows.append(
            {
                "images x voxels": f"{n_images} x {n_voxels}",
                "work": work,
                "command, s": times[0],
                "library, s": times[1],
            }
        )

    def time_fit(model: str, settings: dict[str, Any]) -> None:
        arguments: list[object] = ["fit", file, "--model", model, *(f"--set={k}={v}" for k, v in settings.items())]
        for state in ("cold", "warm"):
            out = folder / f"{model}-{state}"
            both(
                f"fit {model}, {state} cache", arguments, lambda: ne.fit(file, model, **settings), out, state == "cold"
            )

    file, run, images = folder / "data.h5", folder / "rf-ridge-warm", own / "images"
    both("prepare", ["prepare", "folder", own], lambda: ne.load_dataset(own).save(folder / "again.h5"), file)
    for model, settings in FITS.items():
        time_fit(model, settings)
    both("predict", ["predict", run, images], lambda: ne.load_model(run).predict(images), folder / "new.npy")
    both("fields", ["fields", run], lambda: ne.map_fields(ne.load_model(run)), folder / "fields.csv")
    both("report", ["report", run], lambda: write_report([run], folder / "again"), folder / "report")
    return rows


def main(n_images: int = 300, n_voxels: int = 150) -> None:
    starts = {"--help": command("--help"), "import neural_encoding": python("-c", "import neural_encoding")}
    show("Starting", [{"work": work, "seconds": time} for work, time in starts.items()])
    os.environ["NEURAL_ENCODING_QUIET"], rows = "1", []
    for scale in (1, 10):
        with TemporaryDirectory() as folder:
            rows += time_features(Path(folder), scale * n_images, scale * n_voxels)
    show("Features", rows)


if __name__ == "__main__":
    typer.run(main)
