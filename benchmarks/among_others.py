"""A recording's units by rf-ridge, alone and among many voxels of noise.

python benchmarks/among_others.py RECORDING
"""

from pathlib import Path

import numpy as np
import typer
from measuring import show

import neural_encoding as ne


def main(recording: Path, n_others: int = 60_000) -> None:
    data, rng = ne.load_dataset(recording), np.random.default_rng(0)
    responses = np.hstack([data.responses, rng.standard_normal((len(data.images), n_others), np.float32)])
    crowd = ne.Dataset.from_arrays(data.images, responses, split=data.stimuli.split)
    del responses
    alone, among = (ne.fit(one, "rf-ridge").run.scores.pcc[: len(data.voxels)] for one in (data, crowd))
    row = {"alone": f"{alone.mean():.4f}", f"among {n_others}": f"{among.mean():.4f}"}
    show(f"Mean test r on {recording.name}", [row | {"largest change of a unit": (among - alone).abs().max()}])


if __name__ == "__main__":
    typer.run(main)
