"""Studies as a user runs them: through real jobs, with failures, changes and kills."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from conftest import COMMAND, skip_unless
from hypothesis import given
from hypothesis import strategies as st
from slurm_study import wait_for, what_is_missing

import neural_encoding as ne
from neural_encoding.data.formats.tables import read_written_table
from neural_encoding.features import network
from neural_encoding.study.folds import assign_folds
from neural_encoding.study.running import run_study

ROOT = Path(__file__).parents[1]
TINY = '[settings]\nbackbone = "resnet18"\npretrained = false\nimage_size = 32\n'
TRAINED = '[settings]\nbackbone = "resnet18.a1_in1k"\nimage_size = 32\n'
TRAINED += "width = 16\nmax_words = 8\ntune = false\nepochs = 15\npatience = 15\n"


@pytest.fixture
def write_config(tmp_path):
    ne.simulate(40, 2, image_size=32, rois={"=V1": "position", "FFA": "shape"}).save(tmp_path / "a.h5")

    def write(text):
        (tmp_path / "study.toml").write_text(f'datasets = ["a.h5"]\n{text}')
        return tmp_path / "study.toml"

    return write


def tables(out):
    return {path.name: path.read_bytes() for path in out.glob("*.csv")}


def written(out):
    return {path.parent: path.stat().st_mtime_ns for path in out.glob("runs/*/*/scores.csv")}


def test_a_second_call_does_only_what_is_missing_or_changed(cli, write_config, tmp_path):
    out, grid = tmp_path / """it's "100%" %j %a %t""", 'models = ["ridge"]\nper_roi = true\n' + TINY
    config = write_config(grid + '[variants.broken]\nmodel = "ridge"\nrois = ["ffa"]\nlayers = ["layer9"]')
    assert "3 fits: 3 to do" in cli("study", config, "--out", out, "--dry-run")
    assert not out.exists()

    assert "2 done, 1 failed" in cli("study", config, "--out", out, "--jobs", 2, fails="broken: resnet18 has no layer")
    assert "has no layer" in (out / "index.html").read_text()
    alone = ne.fit(tmp_path / "a.h5", "ridge", rois="=V1", backbone="resnet18", pretrained=False, image_size=32)
    scores = read_written_table(out / "scores.csv").set_index("roi")
    assert scores.pcc["=V1"] == pytest.approx(alone.run.scores.pcc.mean(), abs=1e-4)
    assert all(b",=V1" not in text and b",'=V1" in text for text in tables(out).values())
    before = written(out)

    config = write_config(grid + '[variants.mended]\nmodel = "ridge"\nrois = ["ffa"]\nlayers = ["layer2"]')
    assert "3 fits, 1 to do" in cli("study", config, "--out", out)
    assert before.items() < written(out).items()
    assert not list(out.rglob("*.pkl"))

    ne.simulate(40, 2, image_size=32, rois={"=V1": "position", "FFA": "shape"}, noise=2).save(tmp_path / "a.h5", True)
    changed = run_study(config, out, dry_run=True)
    assert set(changed.status) == {"to do"}
    assert not {out / folder for folder in changed.folder} & written(out).keys()


@pytest.mark.slow
def test_a_killed_study_leaves_no_job_and_finishes_with_the_same_tables(write_config, tmp_path):
    config, out = write_config('models = ["ridge", "atten-rf"]\n' + TRAINED), tmp_path / "killed"
    with subprocess.Popen([COMMAND, "study", config, "--out", out]) as study:
        wait_for(lambda: study.poll() is not None or any(out.glob("runs/*/*/checkpoint.safetensors")), "an epoch")
        jobs = psutil.Process(study.pid).children(recursive=True)
        for job in jobs:  # so that the fit cannot end by itself while we look
            job.send_signal(signal.SIGSTOP)
        with pytest.raises(BlockingIOError, match="Another process"):
            run_study(config, out)
        study.kill()
    for job in jobs:
        job.send_signal(signal.SIGCONT)

    def has_ended(job):
        try:
            return job.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(has_ended, jobs)), "the jobs to end", 60)
    before = written(out)
    assert len(before) == 1

    assert set(run_study(config, out).status) == {"done"}
    assert before.items() < written(out).items()
    run_study(config, tmp_path / "undisturbed")
    assert len(tables(out)) == 5
    assert tables(out) == tables(tmp_path / "undisturbed")


def test_a_job_that_dies_fails_one_fit_and_no_other(write_config, tmp_path):
    config, out = write_config('models = ["atten-rf", "ridge"]\n' + TRAINED), tmp_path / "out"
    with subprocess.Popen([COMMAND, "study", config, "--out", out]) as study:
        wait_for(lambda: study.poll() is not None or any(out.glob("logs/*/*.error")), "a fit to begin")
        [job] = psutil.Process(study.pid).children()
        job.kill()
    fits = pd.read_csv(out / "fits.csv")
    assert (study.returncode, list(fits.status)) == (1, ["failed", "done"])
    assert "killed" in fits.error[0]


def test_ctrl_c_stops_a_study_quietly_and_fails_no_fit(write_config, tmp_path):
    config, out = write_config('models = ["atten-rf"]\n' + TRAINED), tmp_path / "out"
    command = [COMMAND, "study", config, "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0, preexec_fn=hear_ctrl_c) as study:
        wait_for(lambda: study.poll() is not None or any(out.glob("logs/*/*.error")), "a fit to begin")
        jobs = psutil.Process(study.pid).children(recursive=True)
        os.killpg(study.pid, signal.SIGINT)  # as a terminal does
        said = study.stderr.read()
    assert (study.returncode, said.splitlines()[1:]) == (130, ["Stopped. The same command goes on from here"])
    assert not any(job.is_running() for job in jobs)
    assert list(run_study(config, out, dry_run=True).status) == ["to do"]
    assert not list(out.rglob("*.pkl"))


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell starts its background commands deaf to it


@pytest.mark.slow
def test_a_study_killed_on_slurm_finishes_with_the_same_tables():
    skip_unless(not what_is_missing(), f"Slurm {what_is_missing()}")
    script = subprocess.run([sys.executable, ROOT / "scripts" / "slurm_study.py"], capture_output=True, text=True)
    assert script.returncode == 0, script.stderr
    assert "finished 2 of 2 fits; Slurm ran 3 jobs" in script.stdout  # the killed fit again, and not the queued one
    assert "tables equal those of an undisturbed" in script.stdout
    assert "A fit in 3 jobs predicts as a whole one does" in script.stdout  # two shares, and one that joins them


def test_a_dry_run_says_what_each_fit_needs_and_which_cannot_start(cli, write_config, tmp_path):
    config, out = write_config('models = ["ridge"]\nseeds = [0, 1]\n' + TINY), tmp_path / "out"
    fits = run_study(config, out, dry_run=True)
    assert (fits[["seconds", "memory", "disk"]] > 0).all(axis=None)
    assert fits.disk[1] < fits.disk[0]  # the second seed finds its features in the cache
    many = ["--dry-run", "--set", "seeds=" + ",".join(map(str, range(21))), "--set", "per_roi=true"]
    [row] = [line.split() for line in cli("study", config, "--out", out, *many).splitlines() if " ridge " in line]
    assert row[:5] == ["a", "ridge", "to", "do", "42"]
    assert "and may have 0.1" in cli("study", config, "--out", out, "--dry-run", "--memory", 0.1)
    assert not out.exists()


def test_weights_that_cannot_be_fetched_fail_before_any_job(cli, write_config, tmp_path, monkeypatch):
    asked = []

    def offline(name, *_):
        asked.append(name)
        raise ConnectionError(f"Cannot download {name}")

    monkeypatch.setattr(network, "pretrained_digest", offline)
    config = write_config('models = ["ridge", "alexnet-gpf"]\nseeds = [0, 1]\n[settings]\nbackbone = "resnet18"')
    config.write_text(config.read_text() + '\n[variants.stack]\nmembers = ["ridge:resnet34"]')
    cli("study", config, "--out", tmp_path / "out", fails="6 of the fits failed")
    assert asked == ["resnet18", "alexnet", "resnet34"]
    assert not (tmp_path / "out" / "runs").exists()
    assert "Cannot download alexnet" in (tmp_path / "out" / "index.html").read_text()


def test_the_sentence_model_is_fetched_before_any_job(cli, write_config, tmp_path, monkeypatch):
    transformers, asked = pytest.importorskip("transformers"), []

    def offline(name, **_):
        asked.append(name)
        raise OSError("no network")

    monkeypatch.setattr(network, "pretrained_digest", lambda _: "")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", offline)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stack = '[variants.stack]\nmembers = ["sentence-ridge:language_model=lab/other"]'
    config = write_config(f'models = ["sentence-ridge"]\nseeds = [0, 1]\n{stack}')
    cli("study", config, "--out", tmp_path / "out", fails="Cannot download the language model lab/other")
    assert asked == ["sentence-transformers/all-MiniLM-L6-v2", "lab/other"]
    assert not list((tmp_path / "out").rglob("*.log"))


def test_mistakes_are_refused_before_anything_is_written(cli, write_config, tmp_path):
    out, ridge = tmp_path / "out", 'models = ["ridge"]\n'
    cli("study", write_config(ridge), "--out", out, "--folds", 41, fails="41 folds of 40 images")
    cli("study", write_config(ridge + "[slurm]\nmemory = 8"), "--out", out, fails="no key 'memory'")
    cli("study", write_config(ridge + '[slurm]\ntime = "1:00"'), "--out", out, fails="minutes")
    cli("study", tmp_path / "absent.toml", "--out", out, fails="absent.toml")
    ne.simulate(40, 2, image_size=32).select_stable(1).save(tmp_path / "a.h5", overwrite=True)
    cli("study", write_config(ridge), "--out", out, "--folds", 2, fails="without --stable")
    assert not out.exists()

    (tmp_path / "scores.csv").write_text("mine")
    cli("study", write_config(ridge), "--out", tmp_path, fails="would be lost")
    assert (tmp_path / "scores.csv").read_text() == "mine"


def test_folds_score_every_image_and_keep_groups_together(cli, tmp_path):
    data = ne.simulate(40, 2, image_size=32)
    groups = pd.DataFrame({"group": np.arange(40) // 5})
    ne.Dataset.from_arrays(data.images, data.responses, stimuli=groups).save(tmp_path / "a.h5")
    (tmp_path / "study.toml").write_text('datasets = ["a.h5"]\nmodels = ["resnet-fpf"]\n' + TINY + "epochs = 1")
    cli("study", tmp_path / "study.toml", "--out", tmp_path, "--folds", 2)
    [folder] = written(tmp_path)
    run = ne.read_run(folder)
    np.testing.assert_array_equal(run.responses, data.responses)
    assert set(run.stimuli.groupby("group").fold.nunique()) == {1}
    second = np.flatnonzero(run.stimuli.fold == 2)
    np.testing.assert_allclose(
        ne.load_model(folder / "fold-2").predict(data.images[second]), run.predictions[second], atol=0.02
    )
    assert "2-fold cross-validation" in (tmp_path / "index.html").read_text()


@given(st.lists(st.integers(0, 12), min_size=4).filter(lambda groups: len(set(groups)) >= 4), st.integers(2, 4))
def test_folds_are_never_empty_and_as_even_as_their_groups_allow(groups, folds):
    fold = assign_folds(pd.DataFrame({"image": range(len(groups)), "group": groups}), folds)
    sizes = np.bincount(fold, minlength=folds + 1)[1:]
    assert sizes.min() > 0
    assert np.ptp(sizes) <= np.bincount(groups).max()
    assert len(set(zip(groups, fold))) == len(set(groups))


@pytest.mark.parametrize(("paper", "n_fits"), [("atten-rf", 4 * 7 * 6 * 5 + (3 + 7 + 2) * 5), ("icfvem", 3 * 2)])
def test_the_papers_configs_list_their_fits(paper, n_fits, tmp_path):
    assert len(run_study(ROOT / "configs" / f"{paper}.toml", tmp_path, dry_run=True)) == n_fits
