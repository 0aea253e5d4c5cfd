"""Experiments on fitted runs find what was planted."""

from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from conftest import TINY
from PIL import Image
from scipy import stats

import neural_encoding as ne
from neural_encoding.analysis.algonauts import score_submission
from neural_encoding.analysis.experiments import contrast_images, rank_images
from neural_encoding.analysis.field_mapping import map_fields
from neural_encoding.analysis.gradients import attribute_pixels, synthesise_images
from neural_encoding.data.algonauts import read_algonauts
from neural_encoding.data.miniatures import miniature_algonauts
from neural_encoding.models.recipes import MODELS

RANDOM = {"backbone": "resnet18", "pretrained": False, "image_size": 64}
# Model-labelled: the test images of vtc that are filled by a face, two of people and three of animals.
VTC_FACES = {"031", "039", "055", "059", "063"}
X, Y = np.meshgrid((np.arange(64) - 31.5) / 64, (31.5 - np.arange(64)) / 64)


@pytest.fixture(scope="module")
def data():
    return ne.simulate(500, 12, rois={"early": "position", "wide": "shape"}, noise=0.3, image_size=64)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    ne.fit(data, "ridge", out=(folder := tmp_path_factory.mktemp("run")), **RANDOM)
    return folder


def save_discs(folder, places):
    folder.mkdir()
    for number, (x, y) in enumerate(places):
        disc = np.where(np.hypot(X - x, Y - y)[..., None] < 0.1, [220, 40, 40], 128)
        Image.fromarray(disc.astype(np.uint8)).save(folder / f"={number}.png")
    return folder


def test_fields_are_the_planted_ones(data, run, cli, tmp_path):
    assert "(simulated data)" in cli("fields", run, "--out", tmp_path / "fields.csv", "--pictures", 16)
    for fields in (pd.read_csv(tmp_path / "fields.csv"), map_fields(ne.load_model(run), data.images, 16)):
        errors = (
            fields[["field_x", "field_y", "field_size"]].to_numpy() - data.voxels[["true_x", "true_y", "true_size"]]
        )
        assert errors[:12].abs().max().max() < 0.06
        assert errors[:12].mean().abs().max() < 0.03
        assert fields.field_size[12:].median() > 1.3 * fields.field_size[:12].median()


def test_a_disc_in_the_field_ranks_first_and_wins_a_contrast(data, run, cli, tmp_path):
    x, y = data.voxels.loc[0, ["true_x", "true_y"]]
    near = save_discs(tmp_path / "near", [(x + 0.1, y), (x, y), (x, y - 0.1)])
    far = save_discs(tmp_path / "far", [(x + shift, y - 0.45 * np.sign(y)) for shift in (-0.1, 0, 0.1)])
    cli("rank", run, near, "--voxel", 0, "--out", tmp_path / "ranks.csv")
    ranks = pd.read_csv(tmp_path / "ranks.csv")
    assert ranks.image[0] == "'=1.png" and (tmp_path / "ranks.png").exists()
    np.testing.assert_allclose(ranks.response, ne.load_model(run).predict(near)[ranks.row, 0], rtol=1e-5)

    cli("contrast", run, near, far, "--out", tmp_path / "contrast.csv")
    assert pd.read_csv(tmp_path / "contrast.csv").t[0] > 3
    cli("rank", run, near, "--out", tmp_path / "ranks.csv", fails="already exists")
    cli("rank", run, near, "--roi", "V9", "--out", tmp_path / "other.csv", fails="no ROI called 'V9'")


def test_credit_goes_to_the_disc_in_the_field(data, run, cli, tmp_path):
    x, y = data.voxels.loc[0, ["true_x", "true_y"]]
    folder = save_discs(tmp_path / "discs", [(x, y), (x, y - 0.45 * np.sign(y))])
    cli("attribute", run, folder, "--voxel", 0, "--out", tmp_path / "credits.npy")
    credits, model = np.load(tmp_path / "credits.npy"), ne.load_model(run)
    gains = model.predict(folder)[:, 0] - model.predict(np.full((8, 8, 3), 0.5))[0, 0]
    np.testing.assert_allclose(credits.sum(axis=(1, 2)), gains, atol=0.05 * gains[0])
    assert credits[0, np.hypot(X - x, Y - y) < 0.1].sum() > 0.9 * gains[0] > 3 * abs(gains[1])


def test_a_made_image_beats_every_real_one_from_within_the_field(data, run, cli, tmp_path):
    printed = cli("synthesise", run, "--voxel", 0, "--steps", 40, "--out", made := tmp_path / "made.png")
    response = ne.load_model(run).predict(made)[0, 0]
    assert response > data.responses[:, 0].max() and f"{response:.3f}" in printed
    energy = ((np.asarray(Image.open(made)) - 128.0) ** 2).sum(axis=2)
    inside = np.hypot(X - data.voxels.true_x[0], Y - data.voxels.true_y[0]) < 0.2
    assert energy[inside].mean() > 2 * energy[~inside].mean()


@pytest.mark.parametrize("name", MODELS)
def test_experiments_run_on_every_model(name):
    data = ne.simulate(40, 2, image_size=32)
    settings = {key: value for key, value in TINY.items() if key in MODELS[name].settings_type.model_fields}
    model = ne.fit(data, name, **settings)
    ranking = rank_images(model, data.images[:3], "simulated-position")
    assert ranking.response.is_monotonic_decreasing and ranking.response.notna().all()
    assert contrast_images(model, data.images[:3], data.images[3:6]).rois.difference.notna().all()
    if name == "sentence-ridge":
        assert len(map_fields(model, n_pictures=1)) == 6
        with pytest.raises(ValueError, match="no gradient for pixels"):
            attribute_pixels(model, data.images[0])
        return
    assert np.abs(attribute_pixels(model, data.images[0], steps=2)).sum() > 0
    assert np.isfinite(synthesise_images(model, "simulated-position", steps=2).responses).all()


def test_a_voxel_never_measured_spoils_no_gradient(small):
    small.responses[:, 1] = np.nan
    model = ne.fit(small, "ridge", **RANDOM)
    credits = [attribute_pixels(model, small.images[0], target, 2) for target in (0, "simulated-position")]
    np.testing.assert_allclose(*credits, equal_nan=False)


def test_faces_rank_higher_for_the_real_ffa(recordings):
    data = ne.load_dataset(recordings / "vtc")
    model = ne.fit(data, "ridge", backbone="resnet18.a1_in1k", image_size=128)
    ranking = rank_images(model, data.images[data.test], "FFA")
    is_face = ranking.image.str[:3].isin(VTC_FACES)
    assert is_face.sum() == 5
    assert stats.mannwhitneyu(ranking["rank"][is_face], ranking["rank"][~is_face], alternative="less").pvalue < 0.01


def test_a_submission_has_every_vertex_in_its_column(cli, tmp_path):
    root, submission, fitted = tmp_path / "download", tmp_path / "submission.zip", {}
    for name, subject, rois in [("whole", 1, None), ("faces", 3, "FFA"), ("places", 3, "PPA")]:
        miniature_algonauts(root, subject)
        fitted[name] = ne.fit(read_algonauts(root, subject, rois), "ridge", out=tmp_path / name, **RANDOM).run
    printed = cli("algonauts", "write", *(tmp_path / name for name in fitted), "--data", root, "--out", submission)
    assert "subj03/lh_pred_test.npy: " in printed and "subj01" not in printed
    with ZipFile(submission) as archive:
        archive.extractall(tmp_path / "unpacked")
    scores = []
    for subject, side, width in [(1, "lh", 60), (1, "rh", 70), (3, "lh", 60), (3, "rh", 70)]:
        found = np.load(tmp_path / f"unpacked/subj0{subject}/{side}_pred_test.npy")
        expected = np.zeros((8, width), np.float32)
        for run in reversed([run for run in fitted.values() if run.config["data"]["subject"] == subject]):
            its = run.voxels[run.voxels.hemisphere == side][::-1]
            expected[:, its.column] = run.predictions[:, its.index]
        np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)
        measured, ceilings = (
            np.load(next(root.glob(f"subj0{subject}/*/{n}/{side}*"))) for n in ("test_fmri", "noise_*")
        )
        r = [stats.pearsonr(a, b).statistic if b.any() else 0 for a, b in zip(measured.T, found.T)]
        scores += [min(100, 100 * max(its, 0) ** 2 / ceiling) for its, ceiling in zip(r, ceilings)]
    assert score_submission(submission, root).score.iloc[-1] == pytest.approx(np.mean(scores), rel=1e-4)
    assert "(simulated data)" in cli("algonauts", "score", submission, "--data", root)

    next(root.glob("subj01/test_split/test_images/test-0002*")).unlink()
    cli(
        "algonauts",
        "write",
        tmp_path / "whole",
        "--data",
        root,
        "--out",
        submission,
        "--overwrite",
        fails="none missing",
    )
    assert len(ZipFile(submission).namelist()) == 4
