"""Fit models to a recording through the command line, and print test r, time and memory.

    python benchmarks/accuracy.py RECORDING --captions-from COCO --captioner RUN [--only ridge --only stack]

RUN comes from `neural-encoding fit COCO --model captioner --backbone resnet50.tv_in1k --out RUN`.
Each fit has its own process and an empty cache. The interval is a 95% bootstrap over the test images.
"""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Annotated

import numpy as np
import typer
from measuring import isolated, seconds, show

from neural_encoding.metrics import pcc

RESNET50 = "--backbone resnet50.tv_in1k"
FITS = {
    "ridge": "--model ridge",
    "rf-ridge": "--model rf-ridge",
    "banded-ridge": "--model banded-ridge",
    "stack": "--model stack",
    "atten-rf": RESNET50,
    "atten-rf-tuned": f"{RESNET50} --set tune=true --set image_size=256",
    "atten-rf-multilayer": f"{RESNET50} --set preset=multilayer",
    "resnet-fpf": f"--model resnet-fpf {RESNET50}",
    "icfvem": f"--model icfvem {RESNET50} --captioner",
    "cnn-romp": f"--model cnn-romp {RESNET50} --captioner",
    "sentence-ridge": f"--model sentence-ridge {RESNET50} --captioner",
    "gabor-fwrf": "--model gabor-fwrf",
    "alexnet-gpf": "--model alexnet-gpf --no-pretrained",
    "alexnet-fpf": "--model alexnet-fpf --no-pretrained",
    "gnet-fpf": "--model gnet-fpf --no-pretrained",
}


def timed_command(arguments: list[str]) -> tuple[float, float]:
    def command() -> None:
        from neural_encoding.__main__ import main

        with suppress(SystemExit):
            main(arguments)

    with TemporaryDirectory() as os.environ["NEURAL_ENCODING_CACHE"]:
        return seconds(command), process_time()


def mean_r(run: Path) -> str:
    responses, predictions = np.load(run / "responses.npy"), np.load(run / "predictions.npy")
    samples = np.random.default_rng(0).integers(len(responses), size=(1000, len(responses)))
    low, high = np.percentile([np.nanmean(pcc(responses[rows], predictions[rows])) for rows in samples], [2.5, 97.5])
    return f"{np.nanmean(pcc(responses, predictions)):.3f} ({low:.3f} to {high:.3f})"


def main(
    recording: Path,
    captions_from: Annotated[Path, typer.Option()],
    captioner: Annotated[Path, typer.Option()],
    only: list[str] | None = None,
    keep: Path | None = None,
) -> None:
    rows = []
    with TemporaryDirectory() as scratch:
        for name in only or FITS:
            run = Path(keep or scratch, f"{recording.name}-{name}")
            paths = [str(recording), "--out", str(run), "--captions-from", str(captions_from), "--overwrite"]
            options = [*FITS[name].split(), *[str(captioner)] * FITS[name].endswith("--captioner")]
            (time, cpu), memory = isolated(timed_command, ["fit", *paths, *options])
            rows.append(
                {
                    "fit": name,
                    "mean test r": mean_r(run),
                    "seconds": round(time),
                    "CPU seconds": round(cpu),
                    "GB": memory,
                }
            )
            print(rows[-1], flush=True)
    show(f"Fits to {recording.name}", rows)


if __name__ == "__main__":
    typer.run(main)
