"""What donors add: a model's mean test r and time on a recording's second half, with them and without.

    python benchmarks/borrowing.py RECORDING DONOR... [--model stack] [--images 600 --images 150]

It trains on the first so many images. The first fit with donors also fits them, unless the cache has their core.
"""

from pathlib import Path
from time import process_time

import numpy as np
import typer
from measuring import show

import neural_encoding as ne


def main(recording: Path, donors: list[Path], model: str = "rf-ridge", images: list[int] | None = None) -> None:
    whole, rows = ne.load_dataset(recording), []
    test = np.arange(len(whole.images) // 2, len(whole.images))
    for n_images in images or [len(test), 150]:
        kept, split = np.r_[:n_images, test], ["train"] * n_images + ["test"] * len(test)
        data = ne.Dataset.from_arrays(whole.images[kept], whole.responses[kept], split=split)
        alone = None
        for borrow in (None, donors):
            started, fitted = process_time(), ne.fit(data, model, borrow=borrow)
            seconds, r = round(process_time() - started), fitted.run.scores.pcc
            alone = r if alone is None else alone
            scores = {"mean r": round(r.mean(), 3), "least gain": round((r - alone).min(), 3)}
            dropped = fitted.facts.get("donor_images_dropped")
            rows.append(
                {"images": n_images, "donors": bool(borrow), **scores, "dropped": dropped, "CPU seconds": seconds}
            )
            print(rows[-1], flush=True)
    show(f"{model} on {recording.name}", rows)


if __name__ == "__main__":
    typer.run(main)
