"""THINGS-fMRI, THINGS-EEG2 and TVSD: planted values come back through `prepare`, and can be fitted."""

import pickle
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.io import savemat

import neural_encoding as ne
from neural_encoding.data.things_miniatures import miniature_things_eeg2, miniature_things_fmri, miniature_tvsd


def zscored(values, trials):
    """By each session's training trials. In time, a channel has one scale, and keeps its mean time course."""
    if values.ndim == 2:
        by_session = [stats.zmap(values, values[(trials.session == k) & ~trials.is_test]) for k in (1, 2, 3)]
    else:
        parts = [values[(trials.session == k) & ~trials.is_test] for k in (1, 2, 3)]
        scales = [np.sqrt(part.var(axis=0).mean(axis=1, keepdims=True)) for part in parts]
        course = np.mean([part.mean(axis=0) / scale for part, scale in zip(parts, scales)], axis=0)
        by_session = [(values - part.mean(axis=0)) / scale + course for part, scale in zip(parts, scales)]
    return np.array(by_session)[trials.session - 1, trials.index]


def check_design(data, planted, trials):
    assert list(data.stimuli.image[data.trials.stimulus]) == list(trials.image)
    assert list(data.stimuli.concept[data.trials.stimulus]) == list(trials.concept)
    assert set(data.stimuli.image[data.test]) == set(trials.query("is_test").image)
    assert list(data.stimuli.group[data.train]) == list(data.stimuli.concept[data.train])
    assert set(data.stimuli.group[data.train]).isdisjoint(data.stimuli.group[data.test])
    np.testing.assert_array_equal(list(data.images), [planted.pixels[name] for name in data.stimuli.image])
    assert data.meta["simulated"] and data.voxels.noise_ceiling.notna().all()


@pytest.fixture
def prepare(cli, tmp_path):
    def call(source, root, images, *options, fails=None):
        out = tmp_path / "data.h5"
        cli("prepare", source, root, "--images", images, "--out", out, "--overwrite", *options, fails=fails)
        return None if fails else ne.load_dataset(out)

    return call


@pytest.fixture
def fmri(tmp_path):
    return miniature_things_fmri(tmp_path / "things", 2)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning", "ignore:serializing objects")
def test_fmri_comes_back_from_a_file_that_pandas_wrote(prepare, fmri, tmp_path):
    path = fmri.root / "betas_csv/sub-02_ResponseData.h5"
    frame = pd.DataFrame(fmri.responses.T).rename_axis("voxel_id").reset_index()
    frame[::-1].to_hdf(path, key="ResponseData", mode="w")
    with h5py.File(path, "r+") as file:  # PyTables would unpickle this
        file["ResponseData"].attrs["encoding"] = np.bytes_(pickle.dumps(Trap(tmp_path / "ran"), 0))
    data = prepare("things-fmri", path.parent, fmri.images, "--subject", "sub-02")

    check_design(data, fmri, fmri.trials)
    expected = {
        "V1": range(2, 8),
        "hV4": range(8, 12),
        "lFFA": range(14, 17),
        "rFFA": range(20, 23),
        "IT": range(15, 26),
    }
    assert data.voxels.groupby("roi").voxel.agg(list).to_dict() == {roi: list(ids) for roi, ids in expected.items()}
    np.testing.assert_allclose(
        data.trial_responses, zscored(fmri.responses, fmri.trials)[:, data.voxels.voxel], atol=1e-5
    )
    assert list(np.ravel_multi_index(data.voxels[["x", "y", "z"]].to_numpy().T, (2, 3, 5))) == list(data.voxels.voxel)
    assert not (tmp_path / "ran").exists()


def test_fmri_rois(prepare, fmri):
    data = ne.read_things_fmri(fmri.root, fmri.images, 2, "ffa,glasser-p9-46v")
    assert data.voxels.groupby("roi").voxel.agg(list).to_dict() == {
        "FFA": [14, 15, 16, 20, 21, 22],
        "glasser-p9-46v": [28, 29],
    }
    assert set(ne.read_things_fmri(fmri.root, fmri.images, rois="all").voxels.voxel) == set(range(30))
    prepare("things-fmri", fmri.root, fmri.images, "--rois", "lSTS", fails="has no voxels in lSTS")
    prepare("things-fmri", fmri.root, fmri.images, "--subject", 1, fails="choose from 2")
    next(fmri.images.rglob("toy_3_02s.jpg")).unlink()
    prepare("things-fmri", fmri.root, fmri.images, fails="1 of the 56 images, such as toy_3/toy_3_02s.jpg")


def test_fmri_tables_may_be_sorted_and_saved_again_under_openneuros_names(fmri):
    before, folder = ne.read_things_fmri(fmri.root, fmri.images), fmri.root / "betas_csv"
    for old, new in [("StimulusMetadata", "stimulus-metadata"), ("VoxelMetadata", "voxel-metadata")]:
        table = pd.read_csv(path := folder / f"sub-02_{old}.csv").sample(frac=1, random_state=0)
        table.assign(note="checked").to_csv(
            folder / f"sub-02_task-things_{new}.tsv", sep=";", decimal=",", encoding="utf-8-sig"
        )
        path.unlink()
    (folder / "sub-02_ResponseData.h5").rename(folder / "sub-02_task-things_voxel-wise-responses.h5")
    assert ne.read_things_fmri(fmri.root, fmri.images).digest() == before.digest()


@pytest.mark.parametrize(("version", "start"), [("17 channels", -0.02), ("63 channels", -0.02), ("250 Hz", 0)])
def test_eeg_comes_back(prepare, tmp_path, version, start):
    miniature_things_eeg2(tmp_path / "eeg", 1)
    planted = miniature_things_eeg2(tmp_path / "eeg", 10, version=version)
    data = prepare("things-eeg2", planted.root, planted.images, "--subject", 10)
    check_design(data, planted, planted.trials)
    np.testing.assert_array_equal(data.trial_responses, planted.responses[:, :7])
    assert data.times[0] == start and data.meta["subject"] == 10
    assert list(data.voxels.roi[:5]) == ["parietal"] * 2 + ["occipital"] * 2 + ["parieto-occipital"]


def test_eeg_choices(prepare, tmp_path):
    planted = miniature_things_eeg2(tmp_path / "eeg")
    wide = miniature_things_eeg2(tmp_path / "eeg", version="63 channels")
    flat = tmp_path / "flat"
    flat.mkdir()
    for path in planted.images.rglob("*.jpg"):
        shutil.copy(path, flat)
    options = ["--rois", "occipital,pz", "--window", -0.01, 0.03, "--bin", 0.02]
    data = prepare("things-eeg2", planted.root, flat, *options)
    assert list(data.voxels.channel) == ["Pz", "O1", "Oz"] and list(data.times) == [-0.005, 0.015]
    expected = planted.responses[:, [0, 2, 3], 1:5].reshape(-1, 3, 2, 2).mean(axis=3)
    np.testing.assert_allclose(data.trial_responses, expected, atol=1e-6)
    data = ne.read_things_eeg2(wide.root / "preprocessed_data/sub-01__63_channels", flat)
    np.testing.assert_array_equal(data.trial_responses, wide.responses[:, :7])
    prepare("things-eeg2", planted.root, flat, "--window", 0, 500, fails="in seconds")


@pytest.mark.parametrize("name", ["image_metadata.npy", "preprocessed_eeg_test.npy"])
def test_a_hostile_pickle_is_refused(prepare, tmp_path, name):
    planted = miniature_things_eeg2(tmp_path / "eeg")
    path = next(planted.root.rglob(name))
    np.save(path, np.load(path, allow_pickle=True).item() | {"note": Trap(tmp_path / "ran")})
    prepare("things-eeg2", planted.root, planted.images, fails=f"{name}: it is a pickle that would run")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "data.h5").exists()


@pytest.mark.parametrize(("monkey", "v4"), [("N", slice(512, 768)), ("F", slice(832, 1024))])
def test_tvsd_comes_back(prepare, tmp_path, monkey, v4):
    planted = {name: miniature_tvsd(tmp_path / "TVSD", name) for name in "FN"}[monkey]
    prepare("tvsd", planted.root, planted.images, fails="has F, N")
    data = prepare("tvsd", planted.root, planted.images, "--subject", f"monkey{monkey}")
    training, test = (planted.trials[planted.trials.is_test == side] for side in (False, True))
    trials = pd.concat([training.sort_values("row"), test.sort_values(["session", "row"])])
    check_design(data, planted, trials)
    np.testing.assert_allclose(data.trial_responses, planted.responses[trials.index, :, -10:].mean(axis=2), atol=1e-6)
    assert data.times is None and set(data.voxels.roi[:512]) == {"V1"}

    data = prepare("tvsd", planted.root / f"monkey{monkey}", planted.images, "--rois", "V4", "--bin", 0.01)
    check_design(data, planted, planted.trials)
    binned = planted.responses[:, v4].reshape(len(trials), -1, 3, 10).mean(axis=3)
    np.testing.assert_allclose(data.trial_responses, zscored(binned, planted.trials), atol=1e-4)
    assert list(data.times) == [-0.0055, 0.0045, 0.0145]


def test_tvsd_in_older_mat_files_and_with_parts_missing(prepare, tmp_path):
    planted = miniature_tvsd(tmp_path / "TVSD")
    before, folder = ne.read_tvsd(planted.root, planted.images), planted.root / "monkeyN"
    with h5py.File(folder / "THINGS_normMUA.mat") as file:
        matrices = {name: file[name][()].T for name in file}
    savemat(folder / "THINGS_normMUA.mat", matrices)
    lists = planted.trials.drop_duplicates("row").sort_values("row").groupby("is_test")
    paths = [
        np.array([(f"{t.concept}\\{t.image}",) for t in rows.itertuples()], [("things_path", "O")]) for _, rows in lists
    ]
    savemat(folder / "_logs/things_imgs.mat", dict(zip(["train_imgs", "test_imgs"], paths)))
    assert ne.read_tvsd(planted.root, planted.images).digest() == before.digest()

    next(folder.rglob("1024chns*")).unlink()
    prepare("tvsd", planted.root, planted.images, "--bin", 0.01, fails="no 1024chns_mapping")
    (folder / "THINGS_normMUA.mat").write_text("/annex/objects/MD5-s204465522--0123")
    prepare("tvsd", planted.root, planted.images, fails="gin get-content")


@pytest.mark.parametrize(
    ("source", "write", "options", "driven"),
    [
        ("things-fmri", miniature_things_fmri, [], [True]),
        ("things-eeg2", miniature_things_eeg2, [], [False] * 5 + [True] * 3),
        ("tvsd", miniature_tvsd, ["--rois", "IT", "--bin", 0.01], [False, False, True]),
    ],
)
def test_prepared_sets_are_fitted(prepare, tmp_path, source, write, options, driven):
    planted = write(tmp_path / "set", n_concepts=60)
    data = prepare(source, planted.root, planted.images, *options)
    truth = ne.simulate(210, 4, noise=0.1, image_size=32).responses  # what the miniatures' voxels follow
    rows = planted.trials.drop_duplicates("image").set_index("image").row[data.stimuli.image]
    ne.fit(data, "ridge", features={"truth": truth[rows]}, out=tmp_path / "run")
    scores = pd.read_csv(tmp_path / "run/scores.csv")
    accuracy = scores.groupby("time").pcc.mean() if "time" in scores else scores.pcc.mean()
    assert list(np.atleast_1d(accuracy) > 0.3) == driven, accuracy
