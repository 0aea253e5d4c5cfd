"""Every feature through the command line and the library, with a cold and a warm cache, at any sizes.

The default sizes are a usual recording, and ten times that, which is one NSD subject's seven ROIs. The data are
simulated, as JPEG files of NSD's 425 px. So that our own work shows beside the network's, the backbone is ResNet-18
at 128 px, and trained models run one epoch. Features that take images get a tenth of them. A command's time includes
starting Python; the library's leaves out imports.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import typer
from measuring import seconds, show, watched
from PIL import Image

import neural_encoding as ne
from neural_encoding.data.cortex import lay_on_cortex
from neural_encoding.data.images import as_images
from neural_encoding.data.summary import roi_table
from neural_encoding.models.recipes import MODELS
from neural_encoding.models.registry import create_model
from neural_encoding.plots.style import save_figure

LIGHT = {"backbone": "resnet18.a1_in1k", "image_size": 128, "epochs": 1, "max_words": 12}
ROIS = {"V1": "position", "hV4": "colour", "EBA": "shape", "FFA": "category", "OPA": "position"}


class Feature(NamedTuple):
    name: str
    arguments: list[object]
    call: Callable[[Path], object]  # the same work, given where to write
    suffix: str | None = ""  # of --out; None if there is none
    uses_cache: bool = False


def write_data(folder: Path, n_images: int, n_voxels: int) -> None:
    """A user's folder `own`, the same as `data.h5` with places on the cortex, and folders of other images."""
    data, rng = ne.simulate(n_images, n_voxels // len(ROIS), rois=ROIS, noise=2), np.random.default_rng(0)
    names, grain = data.stimuli.image + ".jpg", rng.normal(0, 6, (425, 425, 3)).astype(np.int16)  # as in a photograph
    files = [folder / "own" / "images" / name for name in names]
    files[0].parent.mkdir(parents=True)
    for file, image in zip(files, data.images):
        pixels = np.asarray(Image.fromarray(image).resize((425, 425))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, quality=90)
    names[data.trials.stimulus].to_csv(folder / "own" / "trials.csv", index=False)
    names.to_frame().assign(caption=[texts[0] for texts in data.captions]).to_csv(folder / "own" / "captions.csv")
    np.save(folder / "own" / "responses.npy", data.trial_responses)
    trials = data.trials.assign(pupil=rng.normal(size=len(data.trials)))
    lay_on_cortex(replace(data, images=as_images(files), trials=trials)).save(folder / "data.h5")
    ratings = pd.DataFrame(rng.normal(size=(n_images, 300)).round(4), names.rename("image"))
    ratings.add_prefix("rating").to_csv(folder / "ratings.csv")
    np.save(folder / "embeddings.npy", embeddings := rng.standard_normal((n_images, 2048), np.float32))
    np.save(folder / "tenth.npy", embeddings[::10])
    for name, chosen in {"tenth": files[::10], "other": files[1::10], "few": files[:4]}.items():
        (folder / name).mkdir()
        for file in chosen:
            (folder / name / file.name).hardlink_to(file)
    settings = f'[settings]\nbackbone = "{LIGHT["backbone"]}"\nimage_size = 128\nlayers = ["layer3"]'
    (folder / "study.toml").write_text(f'datasets = ["data.h5"]\nmodels = ["ridge"]\nper_roi = true\n{settings}')


def settings_for(model: str) -> dict[str, Any]:
    wanted = LIGHT | ({"pretrained": False} if model.startswith("alexnet") else {})
    return {key: value for key, value in wanted.items() if key in MODELS[model].settings_type.model_fields}


def _fit(file: Path, model: str, out: Path, /, **settings: Any) -> None:
    ne.fit(file, model, out=out, **settings or settings_for(model))


def fits(folder: Path) -> Iterator[Feature]:
    file, toml = folder / "data.h5", folder / "study.toml"
    commands: dict[str, list[object]] = {
        model: ["fit", file, "--model", model, *(f"--set={key}={value}" for key, value in settings_for(model).items())]
        for model in MODELS
    }
    for model, arguments in commands.items():
        yield Feature(f"fit {model}", arguments, partial(_fit, file, model), uses_cache=True)

    def folds(out: Path) -> None:
        ne.cross_validate(create_model("ridge", settings_for("ridge")), ne.load_dataset(file), 2, out)

    yield Feature("fit ridge --folds 2", [*commands["ridge"], "--folds", 2], folds, uses_cache=True)
    yield Feature("study of 5 fits", ["study", toml], partial(ne.run_study, toml), uses_cache=True)


def own_features(folder: Path) -> Iterator[Feature]:
    """A table of 300 ratings, an array of 2,048 columns, and a nuisance."""
    file, tenth, runs = folder / "data.h5", folder / "tenth", folder / "runs"
    spaces = {"ratings": folder / "ratings.csv", "embeddings": folder / "embeddings.npy"}

    def options(given: dict[str, Path]) -> list[str]:
        return [f"--features={name}={path}" for name, path in given.items()]

    for name, model, more in [
        ("own features, banded-ridge", "banded-ridge", {}),
        ("own features, rf-ridge", "rf-ridge", {}),
        ("own features, ridge with a nuisance", "ridge", {"nuisances": "pupil"}),
    ]:
        arguments = ["fit", file, "--model", model, *options(spaces), *(f"--{k}={v}" for k, v in more.items())]
        yield Feature(name, arguments, partial(_fit, file, model, features=spaces, **more), uses_cache=True)
    both, new = (
        [runs / f"own features, {m}" for m in ("banded-ridge", "rf-ridge")],
        spaces | {"embeddings": folder / "tenth.npy"},
    )
    arguments = ["predict", both[0], tenth, *options(new)]
    yield Feature("own features, predict", arguments, lambda _: ne.load_model(both[0]).predict(tenth, new), ".npy")
    yield Feature("own features, compare", ["compare", *both], lambda _: ne.compare(dict(zip("ab", both))), None)


def uses(folder: Path) -> Iterator[Feature]:
    """What is done with the runs that `fits` left."""
    runs, tenth, other, few = (folder / name for name in ("runs", "tenth", "other", "few"))
    linear, trained = runs / "fit rf-ridge", runs / "fit atten-rf"

    def on(run: Path, work: Callable[[Any], object]) -> Callable[[Path], object]:
        return lambda _: work(ne.load_model(run))

    def placed() -> tuple[Any, ...]:
        run = ne.read_run(linear)
        return run.scores.pcc, run.voxels, run.config["data"], run.arrays

    for name, run in {"rf-ridge": linear, "atten-rf": trained}.items():
        yield Feature(f"predict, {name}", ["predict", run, tenth], on(run, lambda model: model.predict(tenth)), ".npy")
    yield Feature("caption", ["caption", trained, tenth], on(trained, lambda model: model.caption(tenth)), None)
    yield Feature("rank", ["rank", linear, tenth], on(linear, partial(ne.rank_images, images=tenth)), ".csv")
    contrast = partial(ne.contrast_images, first=tenth, second=other)
    yield Feature("contrast", ["contrast", linear, tenth, other], on(linear, contrast), ".csv")
    yield Feature("fields", ["fields", linear], on(linear, ne.map_fields), ".csv")
    attribute = partial(ne.attribute_pixels, images=few)
    yield Feature("attribute, 4 images", ["attribute", linear, few], on(linear, attribute), ".npy")
    yield Feature("synthesise", ["synthesise", linear], on(linear, ne.synthesise_images), ".png")
    yield Feature("map", ["map", linear], lambda out: save_figure(ne.plot_map(*placed()), out), ".png")
    yield Feature("export", ["export", linear], lambda out: ne.export_map(*placed(), path=out), ".gii")  # type: ignore[misc]
    yield Feature("report of one run", ["report", linear], partial(ne.write_report, linear))
    every = [run for model in MODELS if (run := runs / f"fit {model}").exists()]
    yield Feature("report of all models", ["report", *every], partial(ne.write_report, every))


def features(folder: Path) -> Iterator[Feature]:
    own, file = folder / "own", folder / "data.h5"
    yield Feature("prepare folder", ["prepare", "folder", own], lambda out: ne.load_dataset(own).save(out), ".h5")
    yield Feature("info", ["info", file], lambda _: roi_table(ne.load_dataset(file)), None)
    yield from fits(folder)
    yield from own_features(folder)
    yield from uses(folder)


def time_python(*arguments: object) -> tuple[float, float]:
    """The seconds and peak GB of a new Python process."""
    started, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        status, memory = watched(process.pid, process.wait)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return time.perf_counter() - started, memory


def time_feature(feature: Feature, folder: Path, is_large: bool) -> dict[str, Any]:
    """The slowest way and the quickest, and for the main fits those between. Other large fits are timed once."""
    ways = ["command, cold", "command, warm", "library, cold", "library, warm"]
    row: dict[str, Any] = {"work": feature.name} | dict.fromkeys(ways, "")
    if feature.name in ("fit ridge", "fit rf-ridge", "fit atten-rf"):
        chosen = ways[::3] if is_large else ways
    else:
        chosen = ways[:1] if is_large and feature.uses_cache else ways[::3]
    for way in chosen:
        if way.endswith("cold"):
            shutil.rmtree(folder / "cache", ignore_errors=True)
        out = Path(mkdtemp(dir=folder), f"out{feature.suffix or ''}")
        if way.startswith("command"):
            where = [] if feature.suffix is None else ["--out", out]
            row[way], memory = time_python("-m", "neural_encoding", *feature.arguments, *where)
            row.setdefault("GB", memory)
        else:
            row[way] = seconds(partial(feature.call, out))
    print(*(f"{value:.1f}" if isinstance(value, float) else value for value in row.values()), file=sys.stderr)
    if feature.uses_cache:
        (folder / "runs").mkdir(exist_ok=True)
        out.rename(folder / "runs" / feature.name)
    return row


def main(sizes: str = "1000x250,10000x2500", only: str = "") -> None:
    """--sizes are images x voxels. --only is a pattern for the features' names."""
    starts = {"--help": ["-m", "neural_encoding", "--help"], "import neural_encoding": ["-c", "import neural_encoding"]}
    rows = [{"work": work, "seconds": seconds(partial(time_python, *how), 5)} for work, how in starts.items()]
    show("Starting", rows)
    for size in sizes.split(","):
        n_images, n_voxels = map(int, size.split("x"))
        with TemporaryDirectory() as scratch:
            os.environ.update(NEURAL_ENCODING_QUIET="1", NEURAL_ENCODING_CACHE=str(Path(scratch, "cache")))
            ne.fit(ne.simulate(20), "sentence-ridge", **settings_for("sentence-ridge"))  # downloads and imports
            write_data(folder := Path(scratch), n_images, n_voxels)
            chosen = (feature for feature in features(folder) if re.search(only, feature.name))
            rows = [time_feature(feature, folder, n_images * n_voxels > 10**6) for feature in chosen]
        show(f"Seconds, with {n_images:,} images x {n_voxels:,} voxels (simulated)", rows)


if __name__ == "__main__":
    typer.run(main)
