"""NSD, read from miniatures with planted values."""

import itertools
import shutil

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.io import loadmat

import neural_encoding as ne
from neural_encoding.data.miniatures import miniature_nsd
from neural_encoding.data.nsd import read_nsd

# Written out from NSD's manual, apart from the reader's table.
LABELS = {
    "OFA": ("floc-faces", [1]),
    "FFA": ("floc-faces", [2, 3]),
    "OWFA": ("floc-words", [1]),
    "VWFA": ("floc-words", [2, 3]),
    "OPA": ("floc-places", [1]),
    "EBA": ("floc-bodies", [1]),
    "FBA": ("floc-bodies", [2, 3]),
    "V1": ("prf-visualrois", [1, 2]),
    "V2": ("prf-visualrois", [3, 4]),
    "V3": ("prf-visualrois", [5, 6]),
    "hV4": ("prf-visualrois", [7]),
    "PPA": ("floc-places", [2]),
    "RSC": ("floc-places", [3]),
    "early": ("streams", [1]),
    "midlateral": ("streams", [3]),
    "ventral": ("streams", [5]),
    "parietal": ("streams", [7]),
    "nsdgeneral": ("nsdgeneral", [1]),
}
PAPER = list(LABELS)[:7]


def miniature(root, subject=1, formats=("nifti",), **options):
    return miniature_nsd(root, subject, formats=formats, n_vertices=200, image_size=16, **options)


@pytest.fixture
def planted(tmp_path):
    return miniature(tmp_path / "nsd")


def find(planted, name):
    return next(planted.root.rglob(name))


def zscored(values, trials):
    sessions = [(rows.index, rows.index[~rows.is_test]) for _, rows in trials.groupby("session")]
    return np.vstack([stats.zmap(values[rows].astype(float), values[training]) for rows, training in sessions])


@pytest.mark.parametrize("subject", range(1, 9))
def test_planted_values_come_back(cli, tmp_path, subject):
    planted = miniature(tmp_path / "nsd", subject, ["nifti" if subject % 2 else "hdf5"], shape=(5 + subject, 8, 6))
    options = ["--subject", subject, "--rois", ",".join(LABELS), "--coco", planted.coco]
    cli("prepare", "nsd", planted.root, "--out", tmp_path / "data.h5", *options)
    data = ne.load_dataset(tmp_path / "data.h5")

    for roi, (collection, values) in LABELS.items():
        expected = np.argwhere(np.isin(planted.labels[collection], values))
        np.testing.assert_array_equal(data.voxels[data.voxels.roi == roi][["x", "y", "z"]], expected)
    assert data.voxels.voxel.nunique() == len(data.voxels.drop_duplicates(["x", "y", "z"])) < len(data.voxels)
    trials = zscored(planted.responses["func1pt8mm"][:, data.voxels.x, data.voxels.y, data.voxels.z], planted.trials)
    np.testing.assert_allclose(data.trial_responses, trials, atol=1e-5)
    means = pd.DataFrame(trials).groupby(planted.trials.image).mean()
    np.testing.assert_allclose(data.responses, means.loc[data.stimuli.image], atol=1e-5)
    assert set(data.stimuli.image[data.test]) == set(planted.trials.query("is_test").image)
    np.testing.assert_array_equal(list(data.images), [planted.images[number] for number in data.stimuli.image])
    assert data.captions == [planted.captions[number] for number in data.stimuli.image]
    assert all(kind in texts[0] for kind, texts in zip(data.stimuli.supercategory, data.captions))
    assert data.meta.items() >= {"subject": subject, "space": "func1pt8mm", "volume_shape": [5 + subject, 8, 6]}.items()


def test_trials_follow_the_manuals_formula(planted):
    design, data = loadmat(find(planted, "nsd_expdesign.mat")), read_nsd(planted.root)
    for trial in (0, 29, 30, 119):
        place = design["masterordering"][0, trial]
        stimulus = data.stimuli.iloc[data.trials.stimulus[trial]]
        assert stimulus.image == design["subjectim"][0, place - 1] - 1
        assert (stimulus.split == "test") == (place <= design["sharedix"].size)
    assert list(data.voxels.roi.unique()) == PAPER
    assert not any(data.captions)


def test_nifti_hdf5_and_a_mixture_give_the_same_dataset(tmp_path):
    formats = [["nifti"], ["hdf5"], ["nifti", "hdf5"]]
    copies = [miniature(tmp_path / "-".join(kinds), formats=kinds) for kinds in formats]
    find(copies[2], "betas_session02.hdf5").unlink()
    assert len({read_nsd(copy.root).digest() for copy in copies}) == 1


def test_fsaverage_betas(tmp_path):
    planted = miniature(tmp_path, formats=["fsaverage"])
    data = read_nsd(tmp_path, rois="FFA,V1").select_stable(1000)
    assert (data.meta["space"], data.meta["n_vertices"]) == ("fsaverage", {"lh": 200, "rh": 200})
    for (roi, side), voxels in data.voxels.groupby(["roi", "hemisphere"]):
        collection, values = LABELS[roi]
        vertices = np.flatnonzero(np.isin(planted.labels[f"{side}.{collection}"], values))
        np.testing.assert_array_equal(voxels.vertex, vertices)
        expected = zscored(planted.responses[side][:, vertices], planted.trials)
        np.testing.assert_allclose(data.trial_responses[:, voxels.index], expected, atol=1e-5)
    last = data.voxels.drop_duplicates("voxel").iloc[-1]
    assert data.arrays["vertex_before_selection"][-1].tolist() == [1, last.vertex]


def test_transforms_count_from_zero_and_are_optional(planted):
    places = read_nsd(planted.root).arrays["rh.fsaverage_xyz"]
    own = nibabel.load(find(planted, "rh.white-to-fsaverage.mgz")).get_fdata().ravel().astype(int)
    second = nibabel.load(find(planted, "rh.func1pt8-to-layerB2.mgz")).get_fdata().squeeze()[own - 1]
    assert places.shape == (200, 3, 3) and places.dtype == np.float32 and np.isnan(places).any()
    np.testing.assert_allclose(places[:, 1], np.where(second == 9999, np.nan, second - 1), atol=1e-6)
    shutil.rmtree(find(planted, "transforms"))
    assert list(read_nsd(planted.root).arrays) == ["affine"]


def test_a_partial_download_equals_fewer_sessions(planted):
    first_two = read_nsd(planted.root, sessions=2)
    for session in (3, 4):
        find(planted, f"betas_session0{session}.nii.gz").unlink()
    assert read_nsd(planted.root).digest() == first_two.digest()
    assert set(first_two.stimuli.image) == set(planted.trials.query("session <= 2").image)


def test_stable_selection_is_the_papers(cli, planted, tmp_path):
    options = ["--rois", ",".join([*PAPER, "V1", "V2", "V3", "hV4"]), "--stable", "auto"]
    cli("prepare", "nsd", planted.root, "--out", tmp_path / "data.h5", *options)
    data, everything = ne.load_dataset(tmp_path / "data.h5"), read_nsd(planted.root)

    training = planted.trials.query("not is_test")
    showings = np.array([rows.index for _, rows in training.groupby("image")]).T
    values = everything.trial_responses.astype(float)
    pairs = [stats.pearsonr(values[a], values[b]).statistic for a, b in itertools.combinations(showings, 2)]
    voxels, sizes = everything.voxels.assign(direct=np.mean(pairs, axis=0)), everything.voxels.roi.value_counts()
    np.testing.assert_allclose(voxels.stability, voxels.direct, atol=1e-9)
    for roi in PAPER:
        best = voxels[voxels.roi == roi].nlargest(sizes.min(), "direct")
        assert data.voxels[data.voxels.roi == roi].voxel.tolist() == sorted(best.voxel)
    assert data.meta["counts_before_selection"].items() >= sizes.to_dict().items()
    before = dict(zip(map(tuple, data.arrays["xyz_before_selection"]), data.arrays["stability_before_selection"]))
    np.testing.assert_allclose([before[tuple(xyz)] for xyz in voxels[["x", "y", "z"]].to_numpy()], voxels.direct)
    assert "before_selection" in cli("info", tmp_path / "data.h5")


def test_test_trials_and_missing_voxels_change_nothing_else(tmp_path):
    planted = miniature(tmp_path, formats=["hdf5"])
    before = read_nsd(tmp_path, rois="FFA")
    x, y, z = before.voxels.loc[0, ["x", "y", "z"]]
    with h5py.File(find(planted, "betas_session01.hdf5"), "r+") as file:
        for trial in np.flatnonzero(planted.trials.is_test[:30]):
            file["betas"][trial] = 9999
        file["betas"][:, z, y, x] = 0
    after = read_nsd(tmp_path, rois="FFA")
    assert np.isnan(after.trial_responses[:30, 0]).all() and np.isfinite(after.voxels.stability).all()
    np.testing.assert_array_equal(after.responses[after.train, 1:], before.responses[before.train, 1:])
    np.testing.assert_array_equal(after.voxels.stability[1:], before.voxels.stability[1:])


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def spoil_checksum(path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))


def shorten(path):
    nibabel.load(path).slicer[..., :29].to_filename(path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("betas_session02.nii.gz", cut, "betas_session02.nii.gz: it is truncated"),
        ("betas_session02.nii.gz", spoil_checksum, "betas_session02.nii.gz: CRC"),
        ("betas_session02.nii.gz", shorten, "betas_session02.nii.gz has shape (7, 8, 6, 29)"),
        ("betas_session02.hdf5", cut, "truncated file"),
        ("betas_session02.nii.gz", lambda path: path.unlink(), "Session 2 is missing"),
        ("nsd_stimuli.hdf5", cut, "nsd_stimuli.hdf5"),
        ("nsd_expdesign.mat", cut, "nsd_expdesign.mat"),
        ("nsd_stim_info_merged.csv", cut, "nsd_stim_info_merged.csv"),
        ("floc-words.nii.gz", lambda path: path.unlink(), "floc-words.nii.gz: No such file"),
        ("captions_val2017.json", cut, "captions_val2017.json"),
    ],
)
def test_damage_is_named_and_leaves_nothing(cli, tmp_path, name, damage, message):
    planted = miniature(tmp_path / "nsd", formats=["hdf5" if name.endswith("hdf5") else "nifti"])
    damage(find(planted, name))
    cli("prepare", "nsd", planted.root, "--coco", planted.coco, "--out", tmp_path / "data.h5", fails=message)
    assert list(tmp_path.iterdir()) == [planted.root]


def test_bad_options_are_named(cli, planted, tmp_path):
    for option, value, message in [
        ("--rois", "EBA,FAA", "no ROI called 'FAA'"),
        ("--subject", 9, "from 1 to 8"),
        ("--subject", 2, "no betas in"),
        ("--sessions", 37, "Session 5 is missing"),
        ("--sessions", 0, "1 or more"),
        ("--stable", "many", "--stable takes"),
        ("--space", "mni", "no space 'mni'"),
        ("--coco", planted.root / "nsddata", "no captions_train2017.json"),
    ]:
        cli("prepare", "nsd", planted.root, "--out", tmp_path / "data.h5", option, value, fails=message)
    assert list(tmp_path.iterdir()) == [planted.root]
