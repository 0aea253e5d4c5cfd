"""Score captioners on photographs that people have captioned.

    python benchmarks/captions.py COCO [--captioner NAME|FOLDER|RUN]... [--image-size 256] [--test-images-of RUN]

It takes every fifth photograph, on which no prompt or size was chosen. A run that learned from COCO has seen most of
those, so score it on its own test images.
Seconds are of CPU time, loading included, and mean something only with an empty cache.
"""

from pathlib import Path
from time import process_time
from typing import Annotated

import pandas as pd
import typer

import neural_encoding as ne
from neural_encoding.data.captions import Corpus
from neural_encoding.nets.describer import DEFAULT_CAPTIONER


def main(
    coco: Path,
    captioner: Annotated[list[str] | None, typer.Option()] = None,
    image_size: int | None = None,
    test_images_of: Path | None = None,
) -> None:
    corpus = Corpus.read(coco)
    names = corpus.images.short_names
    rows = list(map(names.index, ne.read_run(test_images_of).stimuli.image if test_images_of else names[::5]))
    references = [corpus.captions[row] for row in rows]
    firsts, others = [texts[0] for texts in references], [texts[1:] for texts in references]
    scores = {"a person, against the other people": ne.score_captions(firsts, others)}
    scores["a person's caption of another photograph"] = ne.score_captions(firsts[1:] + firsts[:1], references)
    for name in captioner or [DEFAULT_CAPTIONER]:
        started = process_time()
        captions = ne.caption(corpus.images[rows], name, image_size=image_size).caption
        each = (process_time() - started) / len(rows)
        words = captions.str.split().str.len().mean()
        scores[name] = ne.score_captions(list(captions), references) | {"words": words, "seconds an image": each}
    print(f"{len(rows)} photographs\n{pd.DataFrame(scores).T.round(3).to_string(na_rep='')}")


if __name__ == "__main__":
    typer.run(main)
