import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from PIL import Image

import neural_encoding as ne

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

COMMAND = str(Path(sys.executable).with_name("neural-encoding"))
TINY = {"backbone": "test_convnext", "pretrained": False, "image_size": 64, "width": 16, "max_words": 12, "epochs": 2}
TINY |= {"tune": True}  # and so not solved in closed form, which takes longer
TINY_OPTIONS = [f"--set={key}={value}" for key, value in TINY.items()]


def skip_unless(present, why):
    """Skip a test that lacks something, except in CI, which must have it."""
    if not present:
        (pytest.fail if os.environ.get("NEURAL_ENCODING_REQUIRE_ALL") else pytest.skip)(why)


@pytest.fixture(scope="session")
def recordings():
    folder = Path(__file__).parents[2] / "shared" / "data"
    skip_unless(folder.is_dir(), "needs the real recordings in ../shared/data")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEURAL_ENCODING_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NEURAL_ENCODING_QUIET", "0")
        yield


def run_command(*arguments, **environment):
    """The installed command, in a process of its own."""
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Returns what it printed; with `fails`, checks the error instead."""
    from neural_encoding.__main__ import main

    def call(*arguments, fails=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert bool(exit_.value.code) == (fails is not None), out + err
        assert fails is None or fails in err.partition("Error")[2], err
        return out + err

    return call


def write_folder(data, folder):
    """`data` in the layout of a user's own folder."""
    (folder / "images").mkdir(parents=True)
    names = [f"{name}.png" for name in data.stimuli.image]
    for name, image in zip(names, data.images):
        Image.fromarray(image).save(folder / "images" / name)
    data.stimuli.assign(image=names).iloc[data.trials.stimulus][["image", "split"]].to_csv(
        folder / "trials.csv", index=False
    )
    np.save(folder / "responses.npy", data.trial_responses)
    data.voxels[["roi"]].to_csv(folder / "voxels.csv", index=False)
    pd.DataFrame({"image": names, "caption": [c[0] for c in data.captions]}).to_csv(
        folder / "captions.csv", index=False
    )
    return folder


@pytest.fixture
def small():
    return ne.simulate(60, 2, image_size=48)


@pytest.fixture
def folder(small, tmp_path):
    return write_folder(small, tmp_path / "recording")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
