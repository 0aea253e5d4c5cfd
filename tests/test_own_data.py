"""Users' own files, in each format and as people save them."""

from dataclasses import replace

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from nibabel import gifti
from PIL import Image
from scipy.io import savemat

import neural_encoding as ne
from neural_encoding.data.folder import read_folder
from neural_encoding.data.formats.text import read_numbers

NAMES = [f"{number:02}.png" for number in range(12)]
MATRIX = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
VOLUMES = np.random.default_rng(1).normal(size=(3, 4, 5, 12)).astype(np.float32)
AFFINE = np.diag([2.0, 2, 2, 1])


@pytest.fixture
def own(tmp_path):
    """A folder with everything but responses."""
    (tmp_path / "own/images").mkdir(parents=True)
    for shade, name in enumerate(NAMES):
        Image.new("L", (4, 4), shade).save(tmp_path / "own/images" / name)
    pd.DataFrame({"image": NAMES}).to_csv(tmp_path / "own/trials.csv", index=False)
    return tmp_path / "own"


def hdf5(path, **variables):
    """As Python writes it or, for a .mat file, as MATLAB v7.3 does."""
    with h5py.File(path, "w", userblock_size=512 * (path.suffix == ".mat")) as file:
        file.update({name: values.T if path.suffix == ".mat" else values for name, values in variables.items()})


def nifti(path, values, sform=2):
    image = nibabel.Nifti1Image(values, AFFINE)
    image.set_sform(AFFINE, sform)
    image.to_filename(path)
    return path


def surface(path, rows, **more):
    gifti.GiftiImage(darrays=[gifti.GiftiDataArray(row) for row in rows], **more).to_filename(path)
    return path


MATRICES = {
    "plain.npy": lambda path: np.save(path, np.asfortranarray(MATRIX, ">f8")),
    "bare.csv": lambda path: np.savetxt(path, MATRIX, delimiter=","),
    "spaces.csv": lambda path: np.savetxt(path, MATRIX, header="my betas"),
    "pandas.csv": lambda path: pd.DataFrame(MATRIX).to_csv(path),
    "no-index.csv": lambda path: pd.DataFrame(MATRIX).to_csv(path, index=False),
    "german.csv": lambda path: pd.DataFrame(MATRIX, NAMES, list("abcde")).to_csv(
        path, sep=";", decimal=",", index_label="Image", encoding="utf-8-sig"
    ),
    "old.mat": lambda path: savemat(path, {"betas": MATRIX, "tr": 2}),
    "v73.mat": lambda path: hdf5(path, betas=MATRIX),
    "plain.h5": lambda path: hdf5(path, responses=MATRIX, other=VOLUMES),
    "glmsingle.mat": lambda path: savemat(path, {"modelmd": MATRIX.T, "R2": MATRIX[0]}),
    "glmsingle.hdf5": lambda path: hdf5(path, betasmd=MATRIX.T[:, None, None], R2=MATRIX[0]),
    "freesurfer.mgz": lambda path: nibabel.MGHImage(MATRIX.T[:, None, None], AFFINE).to_filename(path),
}


@pytest.mark.parametrize("name", MATRICES)
def test_matrices_come_back(own, name):
    MATRICES[name](own / f"responses.{name}")
    np.testing.assert_array_equal(ne.load_dataset(own).responses, MATRIX)
    np.save(own / "mask.npy", [False, True, True, False, True])
    np.testing.assert_array_equal(ne.load_dataset(own).responses, MATRIX[:, [1, 2, 4]])


VOLUME_FILES = {
    "betas.nii.gz": lambda path: nifti(path, VOLUMES),
    "betas.npy": lambda path: np.save(path, VOLUMES),
    "TYPED.mat": lambda path: savemat(path, {"modelmd": VOLUMES, "R2": VOLUMES[..., 0]}),
    "TYPED-v73.mat": lambda path: hdf5(path, modelmd=VOLUMES, R2=VOLUMES[..., 0]),
    "TYPED.hdf5": lambda path: hdf5(path, betasmd=VOLUMES, R2=VOLUMES[..., 0]),
}


@pytest.mark.parametrize("name", VOLUME_FILES)
def test_volumes_come_back_in_one_order(cli, own, tmp_path, name):
    labels, mask = np.zeros((3, 4, 5), np.float32), np.ones((3, 4, 5), np.float32)
    labels[2, 0, 1] = labels[0, 3, 4] = labels[1, 1, 1] = 2
    labels[0, 0, 0], labels[2, 3, 0], mask[1, 1, 1] = -1, 10, np.nan
    VOLUME_FILES[name](own / name)
    (own / "rois.csv").write_text("label,roi\n2,FFA\n")
    options = ["--mask", nifti(own / "brain.nii", mask), "--labels", nifti(own / "atlas.nii", labels)]
    cli("prepare", "folder", own, "--responses", own / name, *options, "--out", tmp_path / "data.h5")
    data = ne.load_dataset(tmp_path / "data.h5")
    expected = [["FFA", 0, 3, 4], ["FFA", 2, 0, 1], ["label-10", 2, 3, 0]]
    assert data.voxels[["roi", "x", "y", "z"]].to_numpy().tolist() == expected
    np.testing.assert_array_equal(data.responses.T, [VOLUMES[x, y, z] for _, x, y, z in expected])
    assert (data.meta["space"], data.meta["volume_shape"]) == ("volume", [3, 4, 5])
    np.testing.assert_array_equal(data.arrays["affine"], AFFINE)


def test_sessions_follow_in_the_order_given(own):
    paths = [nifti(own / "z.nii", VOLUMES[..., :7], sform=4), nifti(own / "a.nii", VOLUMES[..., 7:], sform=4)]
    data = read_folder(own, paths, mask=nifti(own / "brain.nii", np.ones((3, 4, 5), np.uint8)))
    np.testing.assert_array_equal(data.responses, VOLUMES.reshape(-1, 12).T)
    assert data.meta["space"] == "mni"


def test_surfaces_are_matched_by_hemisphere(own):
    right = surface(own / "sub-1_hemi-R_betas.func.gii", MATRIX[:, 3:])
    left = surface(
        own / "betas.gii", [MATRIX[:, :3].T], meta=gifti.GiftiMetaData(AnatomicalStructurePrimary="CortexLeft")
    )
    table = gifti.GiftiLabelTable()
    table.labels.append(gifti.GiftiLabel(4))
    table.labels[0].label = "V1"
    for side, values in [("lh", [0, 4, 4]), ("rh", [4, 0])]:
        surface(own / f"{side}.labels.label.gii", [np.int32(values)], labeltable=table)
    data = read_folder(own, [right, left])
    assert data.voxels[["roi", "hemisphere", "vertex"]].to_numpy().tolist() == [
        ["V1", "lh", 1],
        ["V1", "lh", 2],
        ["V1", "rh", 0],
    ]
    np.testing.assert_array_equal(data.responses, MATRIX[:, 1:4])
    assert (data.meta["space"], data.meta["n_vertices"]) == ("surface", {"lh": 3, "rh": 2})
    with pytest.raises(ValueError, match="responses are of rh"):
        read_folder(own, right)


def write(path, text):
    path.write_text(text)


def split_copies(own):
    (own / "images/11.png").write_bytes((own / "images/03.png").read_bytes())
    pd.DataFrame({"image": NAMES, "split": ["train"] * 10 + ["test"] * 2}).to_csv(own / "trials.csv")


FAULTS = {
    "12 trials but 11 rows": lambda own: np.save(own / "responses.npy", MATRIX[1:]),
    "np.save('responses.npy'": lambda own: np.save(own / "responses.npy", {"betasmd": VOLUMES}),
    "responses.npy: it is truncated": lambda own: (path := own / "responses.npy").write_bytes(path.read_bytes()[:-4]),
    "responses.csv and responses.npy; keep one": lambda own: write(own / "responses.csv", "1"),
    "has no responses.npy": lambda own: (own / "responses.npy").unlink(),
    "00.png in both splits": lambda own: write(own / "trials.csv", "image,split\n00.png,train\n00.png,Test"),
    "03.png and 11.png are one image in both splits": split_copies,
    "group a is in both splits": lambda own: pd.DataFrame(
        {"image": NAMES, "group": "a", "split": ["train", "test"] * 6}
    ).to_csv(own / "trials.csv"),
    "lists no trials": lambda own: write(own / "trials.csv", "image\n"),
    "name no stimulus: they have 'dog'": lambda own: write(own / "captions.csv", "image,caption\ndog,a dog\n"),
    "shape of one trial, (5,)": lambda own: np.save(own / "mask.npy", np.ones((3, 4, 5))),
    "No voxel has a value above 0": lambda own: np.save(own / "mask.npy", np.zeros(5)),
    "must hold whole numbers": lambda own: np.save(own / "labels.npy", np.linspace(0, 1, 5)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named_and_leave_nothing(cli, own, tmp_path, message):
    np.save(own / "responses.npy", MATRIX)
    FAULTS[message](own)
    cli("prepare", "folder", own, "--out", tmp_path / "data.h5", fails=message)
    assert list(tmp_path.iterdir()) == [own]


def test_one_of_several_variables_must_be_named(own):
    savemat(own / "responses.mat", {"early": MATRIX, "late": -MATRIX})
    with pytest.raises(ValueError, match="it holds early, late"):
        read_folder(own)
    np.testing.assert_array_equal(read_folder(own, variable="late").responses, -MATRIX)


def test_copies_and_groups_are_held_out_together(own):
    np.save(own / "responses.npy", MATRIX)
    for name in NAMES[6:]:
        (own / "images" / name).write_bytes((own / "images" / NAMES[int(name[:2]) - 6]).read_bytes())
    first, second = read_folder(own).test
    assert second == first + 6
    pd.DataFrame({"image": NAMES, "group": list("abc") * 4}).to_csv(own / "trials.csv")
    assert np.diff(read_folder(own).test).tolist() == [3, 3, 3]


def test_bad_voxels_harm_no_others(cli, own):
    pd.DataFrame({"image": NAMES[:6] * 2, "session": [1] * 6 + [2] * 6}).to_csv(own / "trials.csv")
    write(own / "voxels.csv", "unit;ROI\n1;V1\n2;\n3;V1\n4;V1\n5;V1\n")
    np.save(own / "responses.npy", MATRIX)
    clean, spoilt = read_folder(own), MATRIX.copy()
    spoilt[:, 2], spoilt[:, 3], spoilt[:6, 4] = 0.1, np.nan, np.nan
    np.save(own / "responses.npy", spoilt)
    data = read_folder(own)
    np.testing.assert_array_equal(data.responses[:, :2], clean.responses[:, :2])
    pd.testing.assert_frame_equal(data.voxels[:2], clean.voxels[:2])
    assert np.isfinite(data.responses[:, 4]).all()
    rows = [line.split()[:3] for line in cli("info", own).splitlines()]
    assert rows[-2:] == [["V1", "4", "2"], ["other", "1", "0"]]


def test_the_digest_covers_what_a_run_keeps_and_survives_saving(own, tmp_path):
    nifti(own / "responses.nii", VOLUMES), nifti(own / "mask.nii", np.ones((3, 4, 5), np.uint8))
    data = read_folder(own)
    data.save(tmp_path / "data.h5")
    assert ne.load_dataset(tmp_path / "data.h5").digest() == data.digest()
    changes = [{"meta": data.meta | {"subject": 2}}, {"arrays": {"affine": -AFFINE}}, {"captions": [["a"]] * 12}]
    assert len({data.digest(), *(replace(data, **change).digest() for change in changes)}) == 4


@given(
    arrays(
        float, st.tuples(st.integers(2, 6), st.integers(2, 5)), elements=st.floats(-1e6, 1e6).map(lambda x: x + 0.123)
    ),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", ".")]),
    st.booleans(),
    st.booleans(),
)
def test_whatever_pandas_writes_is_read_back(tmp_path_factory, matrix, marks, header, index):
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    pd.DataFrame(matrix).to_csv(path, sep=marks[0], decimal=marks[1], header=header, index=index and header)
    np.testing.assert_array_equal(read_numbers(path, len(matrix)).values, matrix)
