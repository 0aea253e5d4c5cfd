"""What `study configs/atten-rf.toml --dry-run` says on this machine, before NSD has been downloaded.

    python benchmarks/nsd_study.py [--subjects 1]

The generated subjects have NSD's numbers of images, captions and voxels, and small images of noise. Weights are random.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
import pandas as pd
import typer

import neural_encoding as ne
from neural_encoding.cli.study import study
from neural_encoding.data.regions import PAPER_ROIS

STABLE_VOXELS = {"subj01": 355, "subj02": 441, "subj05": 438, "subj07": 316}


def generated(n_train: int, n_test: int, rois: list[str], seed: int = 0) -> ne.Dataset:
    """Five captions an image, of 11 words from 10,000: about COCO's."""
    rng, n_images = np.random.default_rng(seed), n_train + n_test
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghij"), (10_000, 8))])
    return ne.Dataset.from_arrays(
        rng.integers(256, size=(n_images, 16, 16, 3), dtype=np.uint8),
        rng.standard_normal((n_images, len(rois)), np.float32),
        rois=rois,
        split=["train"] * n_train + ["test"] * n_test,
        captions=[[" ".join(one) for one in five] for five in rng.choice(words, (n_images, 5, 11)).tolist()],
        stimuli=pd.DataFrame({"supercategory": rng.choice(["person", "animal"], n_images)}),
    )


def main(subjects: Annotated[int, typer.Option(help="How many of the four to generate.")] = 4) -> None:
    with TemporaryDirectory() as folder:
        for seed, (name, count) in enumerate(list(STABLE_VOXELS.items())[:subjects]):
            generated(8859, 982, np.repeat(PAPER_ROIS, count).tolist(), seed).save(Path(folder, f"{name}.h5"))
        config = shutil.copy(Path(__file__).parents[1] / "configs" / "atten-rf.toml", folder)
        study(Path(config), Path(folder, "results"), dry_run=True, set_=["pretrained=false"])


if __name__ == "__main__":
    typer.run(main)
