"""Planted values come back from each kind of file that users have, at their own trials and places."""

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel import cifti2, freesurfer, gifti
from nilearn.masking import apply_mask
from PIL import Image
from scipy import sparse
from scipy.io import savemat

import neural_encoding as ne
from neural_encoding.data.positions import Positions

NAMES = [f"pic{number}.png" for number in range(12)]
SHUFFLED = np.random.default_rng(0).permutation(12)
MATRIX = np.random.default_rng(1).normal(size=(12, 5)).astype(np.float32)
VOLUMES = np.random.default_rng(2).normal(size=(3, 4, 5, 12)).astype(np.float32)
INSIDE = np.random.default_rng(3).random((3, 4, 5)) < 0.3
AFFINE = nibabel.affines.from_matvec(2 * np.eye(3), [-2, -4, -6])


@pytest.fixture
def own(tmp_path):
    """A folder with everything but responses."""
    (tmp_path / "images").mkdir()
    for shade, name in enumerate(NAMES):
        Image.new("L", (4, 4), 20 * shade).save(tmp_path / "images" / name)
    write_trials(tmp_path)
    return tmp_path


def write_trials(own, image=NAMES, **columns):
    pd.DataFrame({"image": image, **columns}).to_csv(own / "trials.csv", index=False)


def nifti(path, values, affine=AFFINE, **more):
    nibabel.Nifti1Image(np.asarray(values, np.float32), affine, **more).to_filename(path)
    return path


def assert_planted(data, expected=MATRIX):
    np.testing.assert_allclose(data.trial_responses, expected, atol=1e-6)


def assert_volumes(data, inside=INSIDE):
    assert data.voxels[["x", "y", "z"]].to_numpy().tolist() == np.argwhere(inside).tolist()
    assert_planted(data, VOLUMES[inside].T)


# Containers


def cell(*elements):
    cells = np.empty(len(elements), object)
    for place, element in enumerate(elements):
        cells[place] = element
    return cells


def hdf5(path, variables):
    with h5py.File(path, "w") as file:
        file.update(variables)


def mat73(path, variables):
    """As MATLAB writes numbers, text, sparse matrices, cells (lists) and structs (dicts)."""

    def put(group, name, value):
        if isinstance(value, dict):
            item, kind = group.create_group(name), "struct"
            for key, field in value.items():
                put(item, key, field)
        elif isinstance(value, list):
            store = file.require_group("#refs#")
            references = [[put(store, str(len(store)), element).ref] for element in value]
            item, kind = group.create_dataset(name, data=references, dtype=h5py.ref_dtype), "cell"
        elif isinstance(value, str):
            item, kind = group.create_dataset(name, data=np.uint16([[ord(letter)] for letter in value])), "char"
        elif sparse.issparse(value):
            item, kind = group.create_group(name), "double"
            item.update(data=value.data, ir=np.uint64(value.indices), jc=np.uint64(value.indptr))
            item.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
        else:
            item, kind = group.create_dataset(name, data=np.atleast_2d(value).T), "double"
        item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)


def sparse_group(path):
    matrix = sparse.csr_array(MATRIX)
    hdf5(path, {f"X/{name}": getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")})


ONSETS, MIXED_NAMES = 4.0 * np.arange(12), [NAMES[row] for row in SHUFFLED]
MARKS = np.where([[0, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0]], 1, np.nan)
CONTAINERS = {
    "struct.mat": lambda path: savemat(path, {"a": {"b": {"betas": MATRIX}, "tr": 2}, "onsets": ONSETS}),
    "sparse.mat": lambda path: savemat(path, {"spikes": sparse.csc_array(MATRIX), "onsets": ONSETS}),
    "one-cell.mat": lambda path: savemat(path, {"betas": cell(MATRIX), "onsets": ONSETS}),
    "runs.mat": lambda path: savemat(path, {"runs": cell(MATRIX[:4], MATRIX[4:]), "onsets": ONSETS}),
    "turned-runs.mat": lambda path: savemat(path, {"runs": cell(MATRIX[:6].T, MATRIX[6:].T)}),
    "cell-a-trial.mat": lambda path: savemat(path, {"betas": cell(*MATRIX)}),
    "struct-array.mat": lambda path: savemat(
        path, {"t": np.array([(NAMES[r], MATRIX[r]) for r in SHUFFLED], [("shown", object), ("beta", object)])}
    ),
    "named.mat": lambda path: savemat(path, {"betas": MATRIX[SHUFFLED].T, "files": MIXED_NAMES}),
    "struct-73.mat": lambda path: mat73(path, {"r": {"betas": MATRIX, "note": "first try"}, "onsets": ONSETS}),
    "sparse-73.mat": lambda path: mat73(path, {"spikes": sparse.csc_array(MATRIX), "onsets": ONSETS}),
    "runs-73.mat": lambda path: mat73(path, {"runs": [MATRIX[:4], MATRIX[4:]]}),
    "named-73.mat": lambda path: mat73(path, {"betas": MATRIX[SHUFFLED], "files": MIXED_NAMES}),
    "nested.h5": lambda path: hdf5(path, {"s1/v1/betas": MATRIX, "onsets": ONSETS, "up": h5py.SoftLink("/")}),
    "named.h5": lambda path: hdf5(path, {"data/betas": MATRIX[SHUFFLED], "stimuli": MIXED_NAMES}),
    "sparse.h5": sparse_group,
    "named.npz": lambda path: np.savez(path, betas=MATRIX[SHUFFLED], names=MIXED_NAMES, pickled={"a": 1}),
    "sparse.npz": lambda path: sparse.save_npz(path, sparse.coo_array(MATRIX)),
    "bdpy.mat": lambda path: savemat(
        path, {"dataSet": np.c_[ONSETS, MATRIX], "metaData": {"key": cell("VoxelData", "Run"), "value": MARKS}}
    ),
    "bdpy.h5": lambda path: hdf5(
        path,
        {
            "dataset": np.c_[100 + SHUFFLED * 3, MATRIX[SHUFFLED]],
            "metadata/key": ["VoxelData", "stimulus_name"],
            "metadata/value": MARKS,
            **{f"vmap/stimulus_name/{100.0 + 3 * row}": name[:-4] for row, name in enumerate(NAMES)},
        },
    ),
    "turned.npy": lambda path: np.save(path, MATRIX.T),
    "turned.csv": lambda path: pd.DataFrame(MATRIX[SHUFFLED], MIXED_NAMES, list("abcde")).T.to_csv(path),
    "numbered.csv": lambda path: pd.DataFrame(MATRIX[SHUFFLED], SHUFFLED).to_csv(path, index_label="image_id"),
    "units.csv": lambda path: pd.DataFrame(MATRIX, NAMES, [7, 9, 11, 20, 21]).to_csv(path, index_label="file"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_responses_are_found_in_containers(own, name):
    CONTAINERS[name](own / f"responses.{name}")
    assert_planted(ne.load_dataset(own))


def test_what_might_be_the_wrong_array_is_refused(own):
    savemat(own / "two.mat", {"roi": {"V1": MATRIX, "V4": -MATRIX}, "onsets": ONSETS})
    savemat(own / "short.mat", {"betas": MATRIX[1:], "design": np.ones((12, 2))})
    np.savez(own / "pickled.npz", results={"betas": MATRIX}, onsets=ONSETS)
    for name, cause in [("two.mat", "roi.V1, roi.V4"), ("short.mat", "betas, design"), ("pickled.npz", "pickle")]:
        with pytest.raises(ValueError, match=cause):
            ne.read_folder(own, own / name)
    for variable in ["roi.V4", "roi/V4", "V4"]:
        assert_planted(ne.read_folder(own, own / "two.mat", variable=variable), -MATRIX)


# Names and numbers


@pytest.mark.parametrize("header", ["image", "File Name", "stimulus", "anything", ""])
@pytest.mark.parametrize("spelling", ["{}.png", "{}", "C:\\stimuli\\{}.png"])
def test_rows_are_paired_by_any_column_of_names(own, header, spelling):
    table = pd.DataFrame(MATRIX).add_prefix("unit")
    table.insert(2 if header else 0, header, [spelling.format(name[:-4]) for name in NAMES])
    table.iloc[SHUFFLED].to_csv(own / "responses.csv", index=False)
    assert_planted(ne.load_dataset(own))


@given(
    st.lists(st.integers(0, 3), min_size=2, max_size=9).flatmap(
        lambda x: st.tuples(st.just(x), st.permutations(range(len(x))))
    )
)
def test_a_column_of_trial_numbers_undoes_any_shuffle(case):
    from neural_encoding.data.pairing import pair_rows

    shown, shuffle = case
    trials = pd.DataFrame({"image": [NAMES[n] for n in shown], "trial": list(map(str, range(len(shown))))})
    rows = trials.iloc[list(shuffle)].reset_index(drop=True)
    assert np.take(shuffle, pair_rows(rows, trials, "responses")).tolist() == list(range(len(shown)))


@pytest.mark.parametrize("header", ["", "id", "thing", "sideways"])
def test_numbers_that_are_no_count_name_images_under_any_header(own, header):
    names = [(own / "images" / name).rename(own / "images" / f"{100 + n}.png").name for n, name in enumerate(NAMES)]
    write_trials(own, names)
    table = pd.DataFrame(MATRIX, pd.RangeIndex(100, 112, name=header), list("abcde")).iloc[SHUFFLED]
    (table.T if header == "sideways" else table).to_csv(own / "responses.csv")
    assert_planted(ne.load_dataset(own))


def test_names_in_an_hdf5_attribute_pair_the_rows(own):
    with h5py.File(own / "responses.h5", "w") as file:
        file.create_dataset("betas", data=MATRIX[SHUFFLED]).attrs["images"] = [NAMES[n] for n in SHUFFLED]
    assert_planted(ne.load_dataset(own))


def test_rows_that_cannot_be_paired_are_refused(own):
    write_trials(own, NAMES[:6] * 2, session=[1] * 6 + [2] * 6)
    for index, label, cause in [
        (NAMES[:6][::-1] * 2, "file", "differ in session"),
        (NAMES[:6] + NAMES[1:7], "file", "pic6.png, which is no image"),
        (SHUFFLED, "trial", "not in the order of its trial"),
        (SHUFFLED, "thing", "not in the order of its index"),
    ]:
        pd.DataFrame(MATRIX, index, list("abcde")).to_csv(own / "responses.csv", index_label=label)
        with pytest.raises(ValueError, match=cause):
            ne.load_dataset(own)


@pytest.mark.parametrize(
    "spelling", ["images/{0}/{1}.png", "D:\\study\\{0}\\{1}.png", "/old/home/{0}/{1}.png", "{0}/{1}"]
)
def test_trials_name_images_in_subfolders(own, spelling):
    places = [(kind, number) for kind in ("faces", "houses") for number in range(6)]
    for name, (kind, number) in zip(NAMES, places):
        (own / "images" / kind).mkdir(exist_ok=True)
        (own / "images" / name).rename(own / "images" / kind / f"{number}.png")
    np.save(own / "responses.npy", MATRIX)
    write_trials(own, [spelling.format(*place) for place in places])
    (own / "captions.csv").write_text("image,caption\nimages/houses/0.png,a house\n")
    data = ne.load_dataset(own)
    assert [image[0, 0, 0] for image in data.images] == list(range(0, 240, 20))
    assert data.stimuli.image[6] == "houses/0.png" and data.captions[6] == ["a house"]
    write_trials(own, ["0.png"] * 12)
    with pytest.raises(FileNotFoundError, match=r"faces/0\.png or houses/0\.png"):
        ne.load_dataset(own)


def test_extra_columns_are_kept_and_saved(cli, own):
    times = np.r_[np.nan, np.arange(11) / 8]
    write_trials(own, Run=np.repeat([1, 2], 6), RT=times, code=["007", "1_2"] * 6, hit=[True, False] * 6)
    pd.DataFrame(MATRIX, columns=list("abcde")).assign(onset=ONSETS).to_csv(own / "responses.csv", index=False)
    (own / "voxels.csv").write_text("unit;roi;depth\n" + "".join(f"{u};0{n};{n},5\n" for n, u in enumerate("edcba")))
    cli("prepare", "folder", own, "--out", own / "data.h5")
    data = ne.load_dataset(own / "data.h5")
    assert_planted(data)
    np.testing.assert_array_equal(data.trials[["run", "rt", "onset"]], np.c_[np.repeat([1, 2], 6), times, ONSETS])
    assert data.trials[["code", "hit"]][:2].to_numpy().tolist() == [["007", True], ["1_2", False]]
    assert data.voxels[["roi", "depth"]].to_numpy().tolist() == [[f"0{n}", n + 0.5] for n in (4, 3, 2, 1, 0)]


def test_a_table_of_voxels_follows_the_mask_and_millimetres_are_no_indices(own):
    np.save(own / "responses.npy", MATRIX), np.save(own / "mask.npy", [0, 1, 0, 1, 1])
    pd.DataFrame({"roi": list("ABCDE"), "x": np.arange(5) - 2.5, "y": 1, "z": 2}).to_csv(own / "voxels.csv")
    data = ne.load_dataset(own)
    assert list(data.voxels.roi) == list("BDE") and list(data.voxels.x) == [-1.5, 0.5, 1.5]
    assert not Positions(data.voxels, data.meta, data.arrays).in_volume


# Volumes


@pytest.mark.parametrize("suffix", [".nii", ".img"])
def test_a_file_for_each_trial_goes_by_number(own, suffix):
    (own / "responses").mkdir()
    for trial in range(12):
        nibabel.save(nibabel.Nifti1Image(VOLUMES[..., trial], AFFINE), own / f"responses/beta_{trial + 1}{suffix}")
    nifti(own / "mask.nii", INSIDE)
    for responses in [None, own / "responses/beta_*", sorted((own / "responses").iterdir())]:
        assert_volumes(ne.read_folder(own, responses))
    with pytest.raises(ValueError, match="not in the order of its file numbers"):
        ne.read_folder(own, [own / f"responses/beta_{trial + 1}{suffix}" for trial in SHUFFLED])
    write_trials(own, NAMES[:11], beta=[f"beta_{trial + 1}" for trial in SHUFFLED[:11]])
    with pytest.warns(UserWarning, match="Leaving out 1 files"):
        assert_planted(ne.load_dataset(own), VOLUMES[INSIDE].T[SHUFFLED[:11]])


def test_files_named_after_images_go_by_name(own):
    paths = [nifti(own / f"{NAMES[row][:-4]}.nii.gz", VOLUMES[..., row]) for row in SHUFFLED]
    assert_volumes(ne.read_folder(own, paths, mask=nifti(own / "mask.nii", INSIDE)))


def test_an_afni_bucket_gives_its_scaled_coefficients(own):
    whole, factors = np.int16(100 * VOLUMES), np.arange(1, 25) / 64
    names = [f"{name[:-4]}#0_{kind}" for name in MIXED_NAMES for kind in ("Coef", "Tstat")]
    attributes = {
        "DATASET_RANK": [3, 24],
        "DATASET_DIMENSIONS": [3, 4, 5],
        "BRICK_TYPES": [1] * 24,
        "BRICK_FLOAT_FACS": list(factors),
        "DELTA": [-2.0, -2, 2],
        "IJK_TO_DICOM_REAL": list((AFFINE[:3] * [[-1], [-1], [1]]).ravel()),
        "BYTEORDER_STRING": "LSB_FIRST",
        "BRICK_LABS": "~".join(names),
    }
    blocks = []
    for name, value in attributes.items():
        kind = "string" if isinstance(value, str) else "float" if isinstance(value[0], float) else "integer"
        text = f"'{value}~" if kind == "string" else " ".join(map(str, value))
        blocks.append(f"type = {kind}-attribute\nname = {name}\ncount = {len(value)}\n{text}")
    (own / "responses+tlrc.HEAD").write_text("\n" + "\n\n".join(blocks) + "\n")
    (own / "responses+tlrc.BRIK").write_bytes(np.repeat(whole, 2, axis=3).astype("<i2").tobytes("F"))
    nifti(own / "mask.nii", INSIDE)
    expected = nibabel.load(own / "responses+tlrc.HEAD").get_fdata()[INSIDE].T[::2]
    assert_planted(ne.load_dataset(own), expected[SHUFFLED.argsort()])


@pytest.mark.parametrize("layout", [VOLUMES[:, :, :, None], np.moveaxis(VOLUMES, 3, 0), VOLUMES.T])
def test_other_axes_of_volumes(own, layout):
    nifti(own / "responses.nii", layout) if layout.ndim == 5 else np.save(own / "responses.npy", layout)
    nifti(own / "mask.nii", INSIDE[..., None])
    assert_volumes(ne.load_dataset(own))


@pytest.mark.parametrize("turn", [[[0, -1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_masks_and_sessions_in_other_orientations(own, turn):
    nibabel.load(nifti(own / "a.nii", INSIDE)).as_reoriented(turn).to_filename(own / "mask.nii")
    nibabel.load(nifti(own / "b.nii", VOLUMES[..., 7:])).as_reoriented(turn).to_filename(own / "late.nii")
    assert_volumes(ne.read_folder(own, [nifti(own / "early.nii", VOLUMES[..., :7]), own / "late.nii"]))


def test_the_user_says_why_a_mask_is_shifted(cli, own):
    shifted = AFFINE @ nibabel.affines.from_matvec(np.eye(3), [1, 0, 0])
    nifti(own / "responses.nii", VOLUMES), nifti(own / "mask.nii", INSIDE, shifted)
    said = cli("prepare", "folder", own, "--out", own / "data.h5", fails="different grids")
    assert "elsewhere in space" in said and "only a header is off" in said
    cli("prepare", "folder", own, "--align", "index", "--out", own / "data.h5")
    assert_volumes(data := ne.load_dataset(own / "data.h5"))
    np.testing.assert_array_equal(data.arrays["affine"], shifted)
    assert_volumes(ne.read_folder(own, align="space"), np.pad(INSIDE[:-1], [(1, 0), (0, 0), (0, 0)]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_scaled_atlases_keep_their_labels(own, dtype):
    labels = np.where(INSIDE, np.resize([3, 17, 101], INSIDE.shape), np.resize([0, -1], INSIDE.shape))
    nifti(own / "responses.nii", VOLUMES), nifti(own / "atlas.nii", labels, dtype=dtype)
    voxels = ne.read_folder(own, labels=own / "atlas.nii").voxels.sort_values("voxel")
    assert list(voxels.roi) == [f"label-{label}" for label in labels[INSIDE]]
    assert_volumes(ne.read_folder(own, mask=own / "atlas.nii"))


def test_a_file_for_each_roi(own):
    nifti(own / "responses.nii", VOLUMES)
    data = ne.read_folder(own, labels=[nifti(own / "V1.nii", INSIDE), nifti(own / "left_FFA.nii", ~INSIDE)])
    assert_volumes(data.select_rois("left_FFA"), ~INSIDE)


def test_flattened_volumes_need_their_order(own):
    mask = nifti(own / "mask.nii", INSIDE)
    for order, matrix in [
        ("C", apply_mask(nibabel.Nifti1Image(VOLUMES, AFFINE), mask)),
        ("F", VOLUMES.T[:, INSIDE.T]),
        ("F", VOLUMES.reshape(-1, 12, order="F")),
    ]:
        np.save(own / "responses.npy", matrix)
        with pytest.raises(ValueError, match="flattened"):
            ne.load_dataset(own)
        assert_volumes(ne.read_folder(own, order=order))


# Surfaces

PLACES = [["lh", 1], ["lh", 3], ["rh", 0], ["rh", 2]]
CORTEX = cifti2.BrainModelAxis.from_surface([1, 3], 4, "CortexLeft") + cifti2.BrainModelAxis.from_surface(
    [0, 2], 4, "CortexRight"
)
THALAMUS = cifti2.BrainModelAxis("ThalamusLeft", voxel=[[2, 0, 1]], affine=AFFINE, volume_shape=(3, 4, 5))


def cifti(path, values, *axes):
    cifti2.Cifti2Image(np.float32(values), axes).to_filename(path)
    return path


def write_rois(own, kind):
    """V1 at lh 3 and rh 0, and V2 at rh 2."""
    numbers = {"lh": [0, 0, 0, 1], "rh": [1, 0, 2, 0]}
    if kind == "dlabel":
        table = {number: (name, (0, 0, 0, 1)) for number, name in enumerate(["???", "V1", "V2"])}
        whole = [cifti2.BrainModelAxis.from_mask(np.ones(4), f"Cortex{side}") for side in ("Right", "Left")]
        axes = cifti2.LabelAxis(["areas"], [table]), whole[0] + whole[1]
        return cifti(own / "areas.dlabel.nii", [numbers["rh"] + numbers["lh"]], *axes)
    for side, labels in numbers.items():
        colours = np.array([[25, 5, 25, 0], [9, 0, 0, 0], [0, 9, 0, 0]])
        freesurfer.write_annot(own / f"{side}.areas.annot", np.array(labels), colours, ["unknown", "V1", "V2"])
        for label in set(labels) - {0}:
            (own / f"{side}.V{label}.label").write_text(f"#!ascii label\n1\n{labels.index(label)} 0 0 0 0\n")
    return own / f"?h.*.{kind}"


def write_surfaces(own, kind):
    if kind == "cifti":
        return cifti(own / "b.dtseries.nii", MATRIX, cifti2.SeriesAxis(0, 1, 12), CORTEX + THALAMUS)
    whole = np.zeros((12, 8), np.float32)
    whole[:, [1, 3, 4, 6]] = MATRIX[:, :4]
    for side, values in zip(["lh", "rh"], np.hsplit(whole, 2)):
        if kind == "npy":
            np.save(own / f"{side}.betas.npy", values)
        elif kind == "gii":
            arrays = [gifti.GiftiDataArray(values[row].copy(), meta={"Name": NAMES[row]}) for row in SHUFFLED]
            gifti.GiftiImage(darrays=arrays).to_filename(own / f"{side}.betas.gii")
        else:
            for trial, row in enumerate(values):
                nibabel.MGHImage(row[:, None, None], AFFINE).to_filename(own / f"{side}.betas{trial}.mgz")
    return sorted(own.glob("?h.betas*"), reverse=kind != "mgz")


@pytest.mark.parametrize("rois", ["annot", "label", "dlabel"])
@pytest.mark.parametrize("responses", ["mgz", "gii", "npy", "cifti"])
def test_any_surface_goes_with_any_atlas(own, responses, rois):
    data = ne.read_folder(own, write_surfaces(own, responses), labels=write_rois(own, rois))
    assert data.voxels[["hemisphere", "vertex"]].to_numpy().tolist() == PLACES[1:]
    assert list(data.voxels.roi) == ["V1", "V1", "V2"] and data.meta["n_vertices"] == {"lh": 4, "rh": 4}
    assert_planted(data, MATRIX[:, 1:4])


def test_cifti_keeps_its_names_and_both_kinds_of_place(cli, own):
    cifti(own / "responses.dscalar.nii", MATRIX[SHUFFLED], cifti2.ScalarAxis(MIXED_NAMES), CORTEX + THALAMUS)
    cli("prepare", "folder", own, "--out", own / "data.h5")
    assert_planted(data := ne.load_dataset(own / "data.h5"))
    positions = Positions(data.voxels, data.meta, data.arrays)
    np.testing.assert_array_equal(positions.surface(np.arange(5))["rh"], [2, np.nan, 3, np.nan])
    assert np.argwhere(positions.volume(np.arange(5)) >= 0).tolist() == [[2, 0, 1]]
    parcels = cifti2.ParcelsAxis.from_brain_models([("V1", CORTEX[:2]), ("FFA", CORTEX[2:])])
    data = ne.read_folder(own, cifti(own / "b.pscalar.nii", MATRIX[:, :2], cifti2.ScalarAxis(NAMES), parcels))
    assert_planted(data.select_rois("FFA"), MATRIX[:, 1:2])
