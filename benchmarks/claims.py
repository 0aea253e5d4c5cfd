"""Do captions and attention help? Fit the papers' models and their rivals, and record each advantage.

    python benchmarks/claims.py attention|trained|meaning --out nbs/8_papers/claims.csv
    python benchmarks/claims.py runs --out nbs/8_papers/claims.csv --data "V4 201025" --run MODEL=RUN --run RIVAL=RUN

The first three are simulated controls, with three seeds each. `runs` compares finished fits of a recording, such as those
that `accuracy.py --keep` leaves. Rows of the file with the same data and model are replaced.
"""

from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

from neural_encoding.files import atomic_path
from neural_encoding.papers.controls import (
    ABLATIONS,
    advantages,
    attention_control,
    meaning_control,
    meaning_fits,
    seeded_fits,
    with_shuffled_captions,
)

SEEDS = (0, 1, 2)
NETWORK = {"backbone": "resnet18.a1_in1k"}
CAPTIONER = NETWORK | {"width": 64, "grid": 4, "max_words": 9, "learning_rate": 3e-3}


def attention(**settings: Any) -> dict[str, Any]:
    data, name = attention_control(), "atten-rf, trained" if settings else "atten-rf"
    variants = {name: {}} | ABLATIONS
    runs = {
        label: seeded_fits(data, "atten-rf", SEEDS, **CAPTIONER, **settings, **own) for label, own in variants.items()
    }
    layers = {"layers": "last"} if settings else {}
    runs["resnet-fpf"] = seeded_fits(data, "resnet-fpf", SEEDS, **NETWORK, **settings, **layers)
    if not settings:
        runs["shuffled captions"] = seeded_fits(
            with_shuffled_captions(data), "atten-rf", SEEDS, **CAPTIONER, epochs=15, joint_epochs=15
        )
    return runs


def meaning() -> dict[str, Any]:
    settings = CAPTIONER | {"image_size": 96, "tune": False, "width": 128, "grid": 3}
    fits = [meaning_fits(meaning_control(), 3000, seed, **settings) for seed in SEEDS]
    return {name: [one[name] for one in fits] for name in fits[0]}


def main(what: str, out: Annotated[Path, typer.Option()], data: str = "", run: list[str] | None = None) -> None:
    makers = {
        "attention": attention,
        "trained": lambda: attention(closed_form=False),
        "meaning": meaning,
        "runs": lambda: dict(pair.split("=", 1) for pair in run or []),
    }
    runs = makers[what]()
    tables = [advantages(runs)]
    if "shuffled captions" in runs:
        tables.append(advantages({name: runs[name] for name in ("shuffled captions", "w/o Atten")}))
    table = pd.concat(tables).assign(data=data or "simulated")
    print(table.round(3).to_string())
    table = pd.concat([pd.read_csv(out), table]) if out.exists() else table
    with atomic_path(out) as path:
        table.drop_duplicates(["data", "model", "rival", "roi"], keep="last").to_csv(
            path, index=False, float_format="%.4g"
        )


if __name__ == "__main__":
    typer.run(main)
