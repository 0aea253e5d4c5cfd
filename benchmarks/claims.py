"""Do captions and attention help? Fit the papers' models and their rivals, and record each advantage.

    python benchmarks/claims.py attention|meaning --out nbs/8_papers/claims.csv
    python benchmarks/claims.py runs --out nbs/8_papers/claims.csv --data "V4 201025" --run MODEL=RUN --run RIVAL=RUN

The first two are simulated controls, with five seeds each. `runs` compares finished fits of a recording, such as those
that `accuracy.py --keep` leaves. Rows of the file with the same data and model are replaced.
"""

from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

import neural_encoding as ne
from neural_encoding.files import atomic_path
from neural_encoding.papers.controls import ABLATIONS, advantages, attention_control, meaning_control, taught_captioner

SEEDS = range(5)
BACKBONE = "resnet18.a1_in1k"
CAPTIONER = {"backbone": BACKBONE, "max_words": 9, "learning_rate": 3e-3, "batch_size": 32, "patience": 2}


def attention(seed: int) -> list[dict[str, Any]]:
    data, comparisons = attention_control(), []
    with taught_captioner("marked", 1500, 128, **CAPTIONER, width=64, grid=4, seed=seed) as captioner:
        for name, readout in {"atten-rf": {}, "atten-rf, trained": {"closed_form": False}}.items():
            shared: dict[str, Any] = readout | {"seed": seed}
            variants: dict[str, Any] = (
                {name: {}} | ABLATIONS | ({} if readout else {"w/o joint training": {"learning_rate": 1e-12}})
            )
            runs = {
                label: ne.fit(data, "atten-rf", captioner=captioner, **shared, **own) for label, own in variants.items()
            }
            runs["resnet-fpf"] = ne.fit(
                data, "resnet-fpf", backbone=BACKBONE, **shared, layers="last" if readout else None
            )
            comparisons.append(runs)
    return comparisons


def meaning(seed: int) -> list[dict[str, Any]]:
    data = meaning_control()
    with taught_captioner("meaning", 3000, 96, **CAPTIONER, width=128, grid=3, seed=seed) as captioner:
        return [
            {name: ne.fit(data, name, captioner=captioner, tune=False, seed=seed) for name in ("icfvem", "cnn-romp")}
        ]


def main(
    what: str, out: Annotated[Path, typer.Option()], data: str = "simulated", run: list[str] | None = None
) -> None:
    if what == "runs":
        tables = [advantages(dict(pair.split("=", 1) for pair in run or []))]
    else:
        by_seed = map({"attention": attention, "meaning": meaning}[what], SEEDS)
        tables = [advantages({name: [one[name] for one in seeds] for name in seeds[0]}) for seeds in zip(*by_seed)]
    table = pd.concat(tables).assign(data=data)
    print(table.round(3).to_string())
    table = pd.concat([pd.read_csv(out), table]) if out.exists() else table
    with atomic_path(out) as path:
        table.drop_duplicates(["data", "model", "rival", "roi"], keep="last").to_csv(
            path, index=False, float_format="%.4g"
        )


if __name__ == "__main__":
    typer.run(main)
