"""What --dry-run says of some fits, beside what they then take. Each has its own process and an empty cache.

python benchmarks/forecasts.py [--only NAME]...
"""

import os
import shutil
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import typer
from measuring import isolated, seconds, show

import neural_encoding as ne

SMALL = {"backbone": "resnet18.a1_in1k", "image_size": 96}
# Images, voxels, the model, and its settings.
FITS: dict[str, tuple[int, int, str, dict[str, Any]]] = {
    "ridge": (600, 100, "ridge", {"image_size": 160}),
    "ridge, many voxels": (1000, 50_000, "ridge", SMALL | {"layers": "layer2,layer3"}),
    "rf-ridge": (1000, 100, "rf-ridge", SMALL),
    "rf-ridge, many voxels": (600, 30_000, "rf-ridge", SMALL | {"layers": "layer3", "memory": 1.5}),
    "rf-ridge, many images": (3000, 1000, "rf-ridge", SMALL | {"layers": "layer3", "image_size": 64}),
    "banded-ridge": (800, 10_000, "banded-ridge", SMALL),
    "stack": (500, 2000, "stack", SMALL),
    "cnn-romp": (500, 500, "cnn-romp", SMALL | {"tune": False, "epochs": 3, "width": 64}),
    "gabor-fwrf": (500, 200, "gabor-fwrf", {"image_size": 128}),
    "resnet-fpf": (400, 500, "resnet-fpf", SMALL | {"epochs": 5}),
    "atten-rf": (400, 200, "atten-rf", SMALL | {"epochs": 5, "width": 128}),
}


def recording(n_images: int, n_voxels: int, path: Path) -> None:
    """Simulated voxels, repeated as often as it takes, each with noise of its own."""
    few = ne.simulate(n_images, 20, image_size=96, repeats=1)
    responses = np.random.default_rng(0).standard_normal((n_images, n_voxels), np.float32)
    responses += few.responses[:, np.arange(n_voxels) % 60]
    ne.Dataset.from_arrays(few.images, responses, captions=few.captions).save(path)


def fit(name: str, scratch: Path, dry_run: bool) -> Any:
    os.environ["NEURAL_ENCODING_CACHE"] = str(scratch / "cache")
    *_, model, settings = FITS[name]
    call, free, done = ne.fit, [shutil.disk_usage(scratch).free], threading.Event()
    if dry_run:
        return call(scratch / "data.h5", model, dry_run=True, **settings)

    def watch_disk() -> None:
        while not done.wait(0.1):
            free.append(shutil.disk_usage(scratch).free)

    threading.Thread(target=watch_disk, daemon=True).start()
    time = seconds(lambda: call(scratch / "data.h5", model, out=scratch / "run", **settings))
    done.set()
    return time, (free[0] - min(*free, shutil.disk_usage(scratch).free)) / 1e9


def main(only: list[str] | None = None) -> None:
    rows = []
    for name in only or FITS:
        with TemporaryDirectory() as folder:
            recording(*FITS[name][:2], Path(folder, "data.h5"))
            forecast, _ = isolated(fit, name, Path(folder), True)
            (time, disk), memory = isolated(fit, name, Path(folder), False)
            run = sum(file.stat().st_size for file in Path(folder, "run").iterdir()) / 1e9
        pairs = {"seconds": time, "memory": memory, "disk": disk, "run": run}
        rows.append({"fit": name} | {key: f"{getattr(forecast, key):.3g} / {real:.3g}" for key, real in pairs.items()})
        print(rows[-1], flush=True)
    show("Forecast / measured; sizes in GB", rows)


if __name__ == "__main__":
    typer.run(main)
