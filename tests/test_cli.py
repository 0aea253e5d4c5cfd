"""The commands, and the mistakes that users make with them."""

import json
import shutil
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from conftest import COMMAND, TINY, TINY_OPTIONS, contents, run_command

import neural_encoding as ne


def test_prepare_fit_and_predict_elsewhere(cli, small, folder, tmp_path):
    cli("prepare", "folder", folder, "--out", tmp_path / "data.h5")
    printed = cli("fit", tmp_path / "data.h5", "--out", tmp_path / "run", *TINY_OPTIONS)
    assert all(roi in printed for roi in small.voxels.roi)
    (tmp_path / "data.h5").unlink()
    run = shutil.move(tmp_path / "run", tmp_path / "moved")

    nothing = {"HF_HUB_OFFLINE": "1", "NEURAL_ENCODING_CACHE": str(tmp_path / "empty")}
    result = run_command("predict", run, folder / "images", "--out", tmp_path / "new.npy", **nothing)
    assert result.returncode == 0, result.stderr
    names = pd.read_csv(tmp_path / "new.images.csv").image
    assert names.tolist() == sorted(path.name for path in (folder / "images").iterdir())
    rows = pd.Index(names).get_indexer(pd.read_csv(run / "stimuli.csv").image)
    predictions, responses = np.load(run / "predictions.npy"), np.load(run / "responses.npy")
    np.testing.assert_allclose(np.load(tmp_path / "new.npy")[rows], predictions, atol=2e-3)

    scores = pd.read_csv(run / "scores.csv")
    assert list(scores) == ["voxel", "roi", "pcc", "r2", "mse", "noise_ceiling"]
    np.testing.assert_allclose(scores.pcc, pd.DataFrame(responses).corrwith(pd.DataFrame(predictions)), atol=1e-5)
    assert list(pd.read_csv(run / "history.csv"))[:2] == ["epoch", "seconds"]
    assert json.loads((run / "config.json").read_text())["settings"].items() >= TINY.items()
    cli("predict", run, folder / "images", "--out", tmp_path / "new.npy", fails="already exists")
    cli("predict", run, folder / "images", "--out", tmp_path / "new.csv", fails="must end in .npy")


DAMAGE = {
    "180 trials but 179 rows": lambda f: np.save(f / "responses.npy", np.load(f / "responses.npy")[1:]),
    "6 voxels but 1": lambda f: (f / "voxels.csv").write_text("roi\nV1\n"),
    "scene00007.png is named in trials.csv but is missing": lambda f: (f / "images/scene00007.png").unlink(),
    "did you mean scene00007.jpg?": lambda f: (f / "images/scene00007.png").rename(f / "images/scene00007.jpg"),
    "scene00007.png: it is not an image": lambda f: (f / "images/scene00007.png").write_text("oops"),
    "scene00008.png: image file is truncated": lambda f: (p := f / "images/scene00008.png").write_bytes(
        p.read_bytes()[:200]
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_input_is_named_and_leaves_nothing(cli, folder, tmp_path, message):
    DAMAGE[message](folder)
    before = contents(folder)
    cli("prepare", "folder", folder, "--out", tmp_path / "data.h5", fails=message)
    cli("fit", folder, "--out", tmp_path / "run", *TINY_OPTIONS, fails=message)
    assert list(tmp_path.iterdir()) == [folder]
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "attenrf"], "no model called 'attenrf'"),
        (["--set", "widht=3"], "did you mean width?"),
        (["--set", "device=cpu"], "no setting 'device'"),
        (["--epochs", "0"], "epochs=0"),
        (["--rois", "V9"], "no ROI called 'V9'"),
        (["--device", "gpu"], "device 'gpu'"),
        (["--backbone", "resnet19"], "no backbone called"),
        (["--captions-from", "nowhere"], "nowhere must be a folder"),
    ],
)
def test_bad_options(cli, folder, tmp_path, options, message):
    cli("fit", folder, "--out", tmp_path / "run", *options, fails=message)
    assert not (tmp_path / "run").exists()


def test_failed_download_is_an_error(folder, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = run_command("fit", folder, "--backbone", "resnet18.a1_in1k", "--out", tmp_path / "run", **offline)
    assert result.returncode == 1
    assert "Cannot download the pretrained weights of resnet18.a1_in1k" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


def test_occupied_folders(cli, folder, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (run / "notes.txt").write_text("mine")
    cli("fit", folder, "--out", run, *TINY_OPTIONS, fails="--overwrite")
    cli("fit", folder, "--out", run, *TINY_OPTIONS, "--overwrite")
    first = contents(run)
    assert "already holds this fit" in cli("fit", folder, "--out", run, *TINY_OPTIONS)
    cli("fit", folder, "--out", run, *TINY_OPTIONS, "--seed", 1, fails="other data or settings")
    cli("fit", folder, "--out", run, *TINY_OPTIONS, "--set", "warm_up_rate=1e30", "--overwrite", fails="diverged")
    assert contents(run) == first
    cli("fit", folder, "--out", run, *TINY_OPTIONS, "--seed", 1, "--overwrite")
    assert ne.load_model(run).settings.seed == 1
    assert (run / "notes.txt").read_text() == "mine"

    recording = contents(folder)
    cli("fit", folder, "--out", folder, *TINY_OPTIONS, "--overwrite", fails="would be lost")
    assert contents(folder) == recording


def test_a_killed_fit_resumes_to_the_same_predictions(cli, folder, tmp_path):
    options = [*TINY_OPTIONS, "--epochs", "8", "--set", "patience=8"]
    killed = tmp_path / "killed"
    process = subprocess.Popen([COMMAND, "fit", folder, "--out", killed, *options], stderr=subprocess.DEVNULL)
    while not (killed / "history.csv").exists() and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.wait()
    cli("predict", killed, folder / "images", "--out", tmp_path / "early.npy", fails="has not finished")
    assert "Resuming after epoch" in cli("fit", folder, "--out", killed, *options)
    cli("fit", folder, "--out", tmp_path / "unbroken", *options)
    np.testing.assert_array_equal(np.load(killed / "predictions.npy"), np.load(tmp_path / "unbroken/predictions.npy"))
    assert contents(killed).keys() == contents(tmp_path / "unbroken").keys()


def test_subjects_share_a_core(cli, tmp_path):
    for number in (1, 2):
        ne.simulate(30, 1, image_size=48, seed=number).save(tmp_path / f"S{number}.h5")
    cli("prepare", "subjects", tmp_path / "S1.h5", tmp_path / "S2.h5", "--out", tmp_path / "both.h5")
    assert "S2/simulated-shape" in cli("fit", tmp_path / "both.h5", "--out", tmp_path / "run", *TINY_OPTIONS)
    run = ne.read_run(tmp_path / "run")
    assert np.isnan(run.responses).mean() == 0.5
    assert run.scores.mse.notna().all()
    cli(
        "fit",
        tmp_path / "both.h5",
        "--model",
        "ridge",
        "--out",
        tmp_path / "ridge",
        "--backbone",
        "test_resnet",
        "--no-pretrained",
    )


def test_folds_predict_every_image(cli, folder, tmp_path):
    ridge = ["--model", "ridge", "--backbone", "test_resnet", "--no-pretrained", "--set", "image_size=32"]
    assert "60 test images" in cli("fit", folder, "--folds", 2, "--out", tmp_path / "run", *ridge)
    cli("predict", tmp_path / "run", folder / "images", "--out", tmp_path / "new.npy", fails="fold-N")
    cli("fit", folder, "--out", tmp_path / "plain", *ridge)
    cli("report", tmp_path / "run", tmp_path / "plain", "--out", tmp_path)
    assert "recording, 2 folds" in (tmp_path / "index.html").read_text()


def test_models_lists_names_and_settings(cli):
    assert cli("--version").strip() == ne.__version__
    assert "rf-ridge" in cli("models")
    assert "backbone=resnet101.tv_in1k" in cli("models", "atten-rf")
