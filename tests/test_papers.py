"""The two configs, by the commands in their own comments, from miniature downloads to every table and figure."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import paper_figures
import pytest
import typer
from public_captioner import WORDS, save_checkpoint, write_public_checkpoint
from scipy import stats
from typer.testing import CliRunner

import neural_encoding as ne
from neural_encoding.data.miniatures import miniature_bold5000, miniature_nsd
from neural_encoding.data.nsd import read_nsd

CONFIGS = Path(__file__).parents[1] / "configs"


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    """Runs the commands in a config's comments, with more options for the study and for the figures."""
    monkeypatch.chdir(tmp_path)

    def call(paper, subjects, sizes, choices=()):
        text = Path(shutil.copy(CONFIGS / f"{paper}.toml", tmp_path)).read_text()
        prepare, *others, study, figures = re.findall(r"^#   \S+ (.*)", text, re.MULTILINE)
        for subject in subjects:
            cli(*prepare.replace("--subject 1", f"--subject {subject}").replace("1.h5", f"{subject}.h5").split())
        for command in others:
            cli(*command.split())
        cli(*study.split(), *(f"--set={size}" for size in sizes))
        assert (done := draw(*figures.split()[1:], *(f"--set={one}" for one in choices))).exit_code == 0, done.output
        fits = pd.read_csv("results/fits.csv", keep_default_na=False)
        return fits.assign(run=[ne.read_run(Path("results", folder)) for folder in fits.folder])

    return call


def draw(*arguments):
    (app := typer.Typer()).command()(paper_figures.main)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def assert_drawn(paper, figures):
    for suffix in ("pdf", "svg"):
        assert {path.stem for path in Path("paper").glob(f"*.{suffix}")} == {f"{paper}-figure-{n}" for n in figures}
    assert all("imulated" in path.read_text() for path in Path("paper").glob("*.svg"))


def table(name):
    assert Path("paper", f"{name}.tex").exists()
    return pd.read_csv(f"paper/{name}.csv", dtype=str)


def voxel_r(run):
    """From the predictions, and not from any table of ours."""
    return np.nan_to_num(stats.pearsonr(run.responses.astype(float), run.predictions.astype(float)).statistic)


def number(cell):
    return float(re.match(r"-?[\d.]+", cell.lstrip("'").replace("−", "-"))[0])


@pytest.mark.filterwarnings("ignore:A model that depends on its seed", "ignore:An input array is nearly constant")
def test_atten_rf_from_nsd_to_every_table_and_figure(follow, tmp_path):
    for subject in (1, 2):
        miniature_nsd(tmp_path / "NSD", subject, n_images=74, sessions=37, image_size=32, shape=(9, 10, 8))
    (tmp_path / "NSD" / "coco").rename(tmp_path / "COCO")
    sizes = ["datasets=subj01.h5,subj02.h5", "rois=FFA,EBA", "seeds=0", "backbone=test_resnet", "pretrained=false"]
    sizes += ["image_size=64", "width=8", "grid=2", "max_words=4", "epochs=1", "orientations=2", "frequencies=2"]
    sizes += ["top_frequency=8", "shortlist=1"]
    fits = follow("atten-rf", (1, 2), sizes, ["BACKBONES=['resnet18.a1_in1k']", "IMAGE_SIZE=32", "VIEWS=flat"])
    panels = "1a 1b 2 3a 3b 4a 4b 5 6ab 6c 7a 7b 8a 8b 9a 9bc 10 10-alone 11"
    assert_drawn("atten-rf", panels.split())
    assert {run.config["settings"]["preset"] for run in fits.run} == {"paper"}
    fits["r"] = [voxel_r(run).mean() for run in fits.run]

    counts = table("atten-rf-table-1").set_index("subject")
    for subject in ("subj01", "subj02"):
        whole = read_nsd("NSD", int(subject[-1])).voxels.roi.value_counts()
        assert counts.loc[subject, whole.index].map(number).tolist() == whole.tolist()

    cells = table("atten-rf-table-2").query("metric == 'pcc'").set_index("model")
    means = fits[fits.model == fits.base_model].groupby(["model", "rois"]).r.mean()
    assert len(means) == 6 * 2
    assert [number(cells.loc[cell]) for cell in means.index] == pytest.approx(means.tolist(), abs=6e-4)
    assert len(table("atten-rf-table-2-published")) == 3 * 6 * 2

    first, cells = fits[fits.subject == "subj01"].set_index(["rois", "model"]), table("atten-rf-table-3")
    assert list(cells.model) == ["no-attention", "no-rf", "no-atten-rf", "atten-rf"]
    assert cells.pcc.map(number).tolist() == pytest.approx(first.r["EBA"][cells.model].tolist(), abs=6e-4)

    past = table("atten-rf-figure-11-counts").set_index(["roi", "model"])["r > 0.27"]
    assert past.map(number).to_dict() == {
        ("FFA", model): (voxel_r(first.run["FFA", model]) > 0.27).sum() for model in ("multitask", "atten-rf")
    }


def test_icfvem_from_bold5000_to_every_figure(follow, tmp_path):
    for subject in (1, 2):
        miniature_bold5000(tmp_path / "BOLD5000", subject, n_images=20, image_size=32)
    _, encoder, decoder = write_public_checkpoint(tmp_path)
    decoder.fc.weight.mul_(50)  # so that a random captioner speaks, and in several words
    decoder.fc.bias[[word.startswith("<") for word in WORDS]] = -1000
    save_checkpoint(tmp_path, encoder, decoder).rename("BEST_checkpoint_coco_5_cap_per_img_5_min_word_freq.pth.tar")
    fits = follow("icfvem", (1, 2), ["datasets=CSI1.h5,CSI2.h5", "max_words=4", "max_features=64"])
    assert_drawn("icfvem", range(1, 11))

    by_group = [pd.Series(voxel_r(run)).groupby(run.voxels.roi_group).mean() for run in fits.run]
    means = pd.DataFrame(by_group).groupby(fits.model.to_numpy()).mean()
    found = table("icfvem-figure-5-across-subjects").set_index("roi").difference[means.columns].map(number)
    np.testing.assert_allclose(found, means.loc["icfvem"] - means.loc["cnn-romp"], atol=6e-4)

    for options, message in [
        (["--out", "paper"], "is there already"),
        (["--out", "more", "--only", "table-2"], "No table or figure is called 'table-2'"),
        (["--out", "more", "--set", "TRESHOLD=1"], "No choice is called 'TRESHOLD'"),
        (["--out", "more", "--only", "figure-6", "--set", "MODELS=['icfvem', 'x']"], "figure-6: No run is called 'x'"),
    ]:
        assert (refused := draw("results", *options)).exit_code == 1 and message in refused.output
