"""BOLD5000 and Algonauts from miniatures, and stability and ceilings on a real recording."""

import itertools
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_nsd import LABELS, cut, find, zscored

import neural_encoding as ne
from neural_encoding.data.algonauts import read_algonauts
from neural_encoding.data.bold5000 import read_bold5000
from neural_encoding.data.miniatures import miniature_algonauts, miniature_bold5000
from neural_encoding.data.stability import stability

TEN = ["LHEarlyVis", "LHLOC", "LHOPA", "LHPPA", "LHRSC", "RHEarlyVis", "RHLOC", "RHOPA", "RHPPA", "RHRSC"]


@pytest.mark.parametrize(
    ("subject", "options", "remove", "prefix", "recorded"),
    [
        (1, [], None, "", (2, None)),
        (2, ["--release", "2.0"], None, "", (2, None)),
        (2, ["--release", 1], None, "TR34 ", (1, "TR34")),
        (3, ["--tr", 3], "h5", "TR3 ", (1, "TR3")),
        (4, [], "py", "TR34 ", (1, "TR34")),
    ],
)
def test_bold5000_comes_back(cli, tmp_path, subject, options, remove, prefix, recorded):
    planted = miniature_bold5000(tmp_path / "bold", subject, image_size=16)
    if remove:
        shutil.rmtree(find(planted, remove))
    options = [*options, "--subject", f"CSI{subject}", "--coco", planted.coco]
    cli("prepare", "bold5000", planted.root, "--out", tmp_path / "data.h5", *options)
    data = ne.load_dataset(tmp_path / "data.h5")

    assert (data.meta["release"], data.meta["tr"]) == recorded
    assert list(data.voxels.roi.unique()) == TEN
    expected = zscored(np.hstack([planted.responses[prefix + roi] for roi in TEN]), planted.trials)
    np.testing.assert_allclose(data.trial_responses, expected, atol=1e-5)
    assert list(data.stimuli.image[data.trials.stimulus]) == list(planted.trials.image)
    assert set(data.stimuli.image[data.test]) == set(planted.trials.query("is_test").image)
    np.testing.assert_array_equal(list(data.images), [planted.images[name] for name in data.stimuli.image])
    assert data.captions == [planted.captions[name] if "COCO" in name else [] for name in data.stimuli.image]
    assert data.voxels.noise_ceiling.notna().all() and "stability" not in data.voxels


def test_bold5000_groups(cli, tmp_path):
    planted = miniature_bold5000(tmp_path / "bold", image_size=16)
    ten, grouped = read_bold5000(planted.root), read_bold5000(planted.root, rois="RH,LL,RHPPA")
    for group, members in [("LL", TEN[:1]), ("RH", TEN[6:]), ("RHPPA", ["RHPPA"])]:
        ours, theirs = grouped.voxels.roi == group, ten.voxels.roi.isin(members)
        assert list(grouped.voxels.voxel[ours]) == list(ten.voxels.voxel[theirs])
        np.testing.assert_array_equal(grouped.responses[:, ours], ten.responses[:, theirs])
    assert ten.select_rois("RH,LL,RHPPA").digest() == grouped.digest()

    command = ["prepare", "bold5000", planted.root, "--out", tmp_path / "data.h5"]
    cli(*command, "--stable", "auto", fails="repeated training images")
    cli(*command, "--rois", "LOC", fails="no ROI called 'LOC'")
    cut(find(planted, "CSI1_imgnames.txt"))
    cli(*command, fails="but the list of images has")
    assert list(tmp_path.iterdir()) == [planted.root]


def test_the_real_bold5000_lists_give_the_papers_counts(recordings, tmp_path):
    lists, images = recordings / "bold5000-lists", tmp_path / "Presented_Stimuli"
    images.mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "blank.png")
    for name in set((lists / "CSI1_imgnames.txt").read_text().split()):
        (images / name).hardlink_to(tmp_path / "blank.png")
    (tmp_path / "lists").symlink_to(lists)
    repeated = set((lists / "repeated_stimuli_113_list.txt").read_text().split())
    for subject, release, n_trials, counts in [
        (1, 1, 5254, (4803, 113)),
        (1, 2, 5254, (4803, 113)),
        (4, 1, 3108, (2862, 90)),
    ]:
        values = np.random.default_rng(0).normal(size=(n_trials, 2))
        with h5py.File(tmp_path / f"CSI{subject}_ROIs_TR34.h5", "w") as file:
            file.update(dict.fromkeys(TEN, values))
        np.save(tmp_path / f"CSI{subject}_GLMbetas-TYPED-FITHRF-GLMDENOISE-RR_allses_LHPPA.npy", values)
        data = read_bold5000(tmp_path, subject, "LHPPA", release=release)
        assert (len(data.train), len(data.test)) == counts
        assert set(data.stimuli.image[data.test]) <= repeated
        assert set(data.trials.session.value_counts()) == {333, 370}
        assert subject == 4 or data.stimuli.coco_id.notna().sum() == 2000


@pytest.fixture
def algonauts(tmp_path):
    return miniature_algonauts(tmp_path / "algonauts", 5, n_vertices=300, image_size=16)


def test_algonauts_comes_back_without_unpickling(cli, algonauts, tmp_path):
    np.save(find(algonauts, "roi_masks") / "mapping_floc-faces.npy", {1: "OFA"})
    cli("prepare", "algonauts", tmp_path, "--subject", 5, "--coco", algonauts.coco, "--out", tmp_path / "data.h5")
    data = ne.load_dataset(tmp_path / "data.h5")
    assert list(data.stimuli.image) == list(algonauts.trials.image)
    assert list(data.test) == list(np.flatnonzero(algonauts.trials.is_test))
    np.testing.assert_array_equal(list(data.images), list(algonauts.images.values()))
    assert data.captions == list(algonauts.captions.values())
    assert data.meta["n_columns"] == {"lh": 60, "rh": 70} and data.meta["n_vertices"] == {"lh": 300, "rh": 300}
    for side, voxels in data.voxels.groupby("hemisphere"):
        assert set(voxels.column) == set(range(data.meta["n_columns"][side]))
        np.testing.assert_array_equal(data.responses[:, voxels.index], algonauts.responses[side][:, voxels.vertex])
        test, ceilings = (np.load(find(algonauts, f"{side}_{name}.npy")) for name in ("test_fmri", "noise_ceiling"))
        np.testing.assert_array_equal(data.responses[data.test][:, voxels.index], test[:, voxels.column])
        np.testing.assert_array_equal(voxels.noise_ceiling, ceilings[voxels.column])
        for roi, (collection, values) in list(LABELS.items())[:13]:
            expected = np.flatnonzero(np.isin(algonauts.labels[f"{side}.{collection}"], values))
            np.testing.assert_array_equal(voxels[voxels.roi == roi].vertex, expected)


def test_algonauts_without_its_test_responses(tmp_path):
    planted = miniature_algonauts(tmp_path, n_vertices=300, image_size=16, test_fmri=False)
    data = read_algonauts(tmp_path, rois="ventral")
    assert len(data.stimuli) == 40 and data.voxels.noise_ceiling.isna().all() and set(data.voxels.roi) == {"ventral"}
    assert list(data.stimuli.split == "test") == list(data.stimuli.nsd_id % 5 == 0)
    find(planted, "nsd_stim_info_merged.csv").unlink()
    assert len(read_algonauts(tmp_path / "subj01").test) == 4


def test_algonauts_refusals(cli, algonauts, tmp_path):
    command = ["prepare", "algonauts", algonauts.root, "--subject", 5, "--out", tmp_path / "data.h5"]
    cli(*command, "--stable", 5, fails="single trials")
    np.save(path := find(algonauts, "rh_training_fmri.npy"), np.load(path).T)
    cli(*command, fails="rh_training_fmri.npy has shape (70, 40)")
    cut(path)
    cli(*command, fails="rh_training_fmri.npy: it is truncated")
    assert list(tmp_path.iterdir()) == [algonauts.root]


def test_stability_and_ceilings_of_v4_equal_a_direct_computation(recordings):
    folder = recordings / "v4/210325"
    trials, values = pd.read_csv(folder / "trials.csv"), np.load(folder / "responses.npy").astype(float)
    by_image = [values[rows.index] for _, rows in trials.query("split == 'train'").groupby("image")]
    showings = [np.array([own[k] for own in by_image]) for k in range(min(map(len, by_image)))]
    pairs = [np.diag(np.corrcoef(a.T, b.T), 50) for a, b in itertools.combinations(showings, 2)]
    noise = np.mean([own.var(axis=0, ddof=1) for own in by_image], axis=0)
    signal = np.vstack(by_image).var(axis=0, ddof=1) - noise
    ceiling = signal / (signal + noise * (1 / trials.query("split == 'test'").image.value_counts()).mean())

    data = ne.load_dataset(folder)
    np.testing.assert_allclose(data.voxels.stability, np.mean(pairs, axis=0), atol=1e-9)
    np.testing.assert_allclose(data.voxels.noise_ceiling, ceiling, atol=1e-6)
    assert list(data.select_stable(10).voxels.voxel) == sorted(np.argsort(np.mean(pairs, axis=0))[-10:])


@given(st.integers(0, 10**6), st.floats(0.01, 100), st.floats(-100, 100))
def test_stability_ignores_units_test_trials_and_other_voxels(seed, gain, baseline):
    rng = np.random.default_rng(seed)
    shown, is_test = rng.permutation(np.r_[:20, :20, :15]), np.arange(20) % 7 == 0
    trials = rng.normal(size=(55, 3))
    changed = trials * gain + baseline
    changed[is_test[shown]], changed[:, 1] = 1e6, np.nan
    np.testing.assert_allclose(
        stability(changed, shown, is_test)[::2], stability(trials, shown, is_test)[::2], atol=1e-5
    )
