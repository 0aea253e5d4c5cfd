"""A planted vertex or voxel is found again in the pixels of each kind of map, and in exported files."""

import json
import struct
import sys
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
from conftest import skip_unless
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import neural_encoding as ne
from neural_encoding.analysis.exports import export_map
from neural_encoding.data.cortex import fsaverage5, lay_on_cortex
from neural_encoding.data.formats.patches import read_patch
from neural_encoding.data.miniatures import miniature_nsd
from neural_encoding.data.nsd import read_nsd
from neural_encoding.data.positions import Positions
from neural_encoding.plots.flat_maps import nsd_flat_map, pycortex_flat_map, to_pycortex
from neural_encoding.plots.maps import plot_map, why_no_map

SIDES, N = ("lh", "rh"), 10242
FSAVERAGE = {"space": "fsaverage", "n_vertices": {"lh": 163842, "rh": 163842}}
RIDGE = {"backbone": "resnet18", "pretrained": False, "image_size": 32}
STYLE = {"cmap": "bwr", "limits": (0, 1), "outlines": False}  # 1 is pure red
LANDMARKS = {"lateral": (58, -25, 2), "medial": (6, -60, 40), "posterior": (24, -97, 8), "ventral": (38, -50, -21)}


def red_pixels(image):
    return np.argwhere((np.asarray(image.get_array()) == [255, 0, 0]).all(axis=2))


def nearest_vertex(side, mni):
    return np.linalg.norm(fsaverage5(side).pial - np.multiply(mni, [-1 if side == "lh" else 1, 1, 1]), axis=1).argmin()


def found_at(figure, side, stacked=False):
    """The mean red pixel, as fractions of the hemisphere's width and height from its lower left."""
    image = figure.axes[0].images[0]
    brain = (np.asarray(image.get_array()) < 255).any(axis=2)
    red, axis = red_pixels(image), 0 if stacked else 1
    middle, gaps = brain.shape[axis] / 2, np.flatnonzero(~brain.any(axis=1 - axis))
    pixels = np.argwhere(brain)
    pixels = pixels[(pixels[:, axis] > gaps[abs(gaps - middle).argmin()]) == (side == "rh")]
    assert len(red) and np.ptp(red, axis=0).max() < 0.1 * brain.shape[0]
    down, across = (red.mean(axis=0) - pixels.min(axis=0)) / np.ptp(pixels, axis=0)
    return np.array([across, 1 - down])


def fraction(points, vertex, among=slice(None)):
    return (points[vertex] - points[among].min(axis=0)) / np.ptp(points[among], axis=0)


def on_flat(side, vertex):
    return fraction(fsaverage5(side).flat[:, :2], vertex, np.unique(fsaverage5(side).flat_faces))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("view", ["flat", *LANDMARKS])
def test_a_planted_vertex_lands_in_its_place(view, side):
    vertex = nearest_vertex(side, LANDMARKS.get(view, (49, -72, 4)))
    voxels = pd.DataFrame({"roi": "a", "hemisphere": ["lh", "rh", "rh"], "vertex": [vertex, vertex, 163841]})
    figure = plot_map([side == "lh", side == "rh", True], voxels, FSAVERAGE, {}, views=view, **STYLE)
    right, front, up = fraction(fsaverage5(side).inflated, vertex)
    expected = {
        "flat": on_flat(side, vertex),
        "lateral": (1 - front if side == "lh" else front, up),
        "medial": (front if side == "lh" else 1 - front, up),
        "posterior": (right, up),
        "ventral": (1 - front, 1 - right),
    }
    np.testing.assert_allclose(found_at(figure, side, view == "ventral"), expected[view], atol=0.015)


@pytest.mark.parametrize("side", SIDES)
def test_an_mni_voxel_lands_on_the_cortex_and_in_its_slice(side):
    vertex, affine = (
        nearest_vertex(side, (49, -72, 4)),
        nibabel.affines.from_matvec(np.diag([-3, 3, 3]), [90, -126, -72]),
    )
    mni = (fsaverage5(side).white[vertex] + fsaverage5(side).pial[vertex]) / 2
    x, y, z = nibabel.affines.apply_affine(np.linalg.inv(affine), mni).round().astype(int)
    voxels = pd.DataFrame({"roi": "a", "x": [x], "y": y, "z": z})
    figure = plot_map([1], voxels, {"space": "mni", "volume_shape": [61, 73, 61]}, {"affine": affine}, **STYLE)
    np.testing.assert_allclose(found_at(figure, side), on_flat(side, vertex), atol=0.015)
    [[row, column]] = red_pixels(figure.axes[1].images[0])
    np.testing.assert_allclose([3 * column - 90, 3 * row - 126], mni[:2], atol=1.5)
    assert f"z = {3 * z - 72} mm" in [text.get_text() for text in figure.axes[1].texts]


@pytest.mark.parametrize(
    "affine", [None, np.eye(4), np.array([[0, -1, 0, 6], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])]
)
def test_slices_show_the_peak_with_left_on_the_left(affine):
    voxels = pd.DataFrame(np.ndindex(30, 7, 30), columns=list("xyz")).assign(roi="a")
    planted = (voxels[list("xyz")] == [13, 2, 22]).all(axis=1)
    [ax, _] = plot_map(planted, voxels, {"space": "volume"}, {} if affine is None else {"affine": affine}, **STYLE).axes
    right, front, up, _ = (np.eye(4) if affine is None else affine) @ [13, 2, 22, 1]
    [(image, label)] = [(image, label) for image, label in zip(ax.images, ax.texts) if len(red_pixels(image))]
    assert red_pixels(image).tolist() == [[front, right]] and image.origin == "lower"
    assert label.get_text().split()[2] == f"{up:.0f}"


def write_patch(path, codes, points):
    records = (struct.pack(">ifff", code, x, y, 0) for code, (x, y) in zip(codes, points))
    path.write_bytes(struct.pack(">ii", -1, len(codes)) + b"".join(records))


@pytest.fixture(scope="module")
def nsd(tmp_path_factory):
    """A miniature whose subject has fsaverage5's shape, and one vertex that alone passes through one voxel."""
    root = miniature_nsd(tmp_path_factory.mktemp("nsd"), n_vertices=N - 50).root
    voxel, vertex = read_nsd(root, 1).voxels.iloc[3], nearest_vertex("rh", (41, -52, -19))
    for side in SIDES:
        points = np.full((N, 1, 1, 3), 9999, np.float32)
        points[vertex] = voxel[list("xyz")].to_numpy(float) + 1.3 if side == "rh" else 9999
        own = np.arange(1, N + 1, dtype=np.float32)[:, None, None]
        for name, values in {"white-to-fsaverage": own, **{f"func1pt8-to-layerB{d}": points for d in "123"}}.items():
            nibabel.MGHImage(values, np.eye(4)).to_filename(
                root / f"nsddata/ppdata/subj01/transforms/{side}.{name}.mgz"
            )
        surface, kept = fsaverage5(side), np.unique(fsaverage5(side).flat_faces)
        for subject in ("subj01", "fsaverage"):
            (folder := root / "nsddata/freesurfer" / subject / "surf").mkdir(parents=True, exist_ok=True)
            nibabel.freesurfer.write_geometry(folder / f"{side}.white", surface.white, surface.flat_faces)
            nibabel.freesurfer.write_morph_data(folder / f"{side}.curv", surface.sulcal_depth)
            turned = surface.flat[kept, :2] @ [[0, 1], [-1, 0]]
            write_patch(folder / f"{side}.full.flat.patch.3d", (kept + 1) * (-1) ** kept, turned)
    data = read_nsd(root, 1)
    return SimpleNamespace(root=root, data=data, vertex=vertex, values=data.voxels.voxel == voxel.voxel)


def test_an_nsd_voxel_lands_on_fsaverage_and_on_the_subjects_patch(nsd):
    place = nsd.data.voxels, nsd.data.meta, nsd.data.arrays
    np.testing.assert_allclose(
        found_at(plot_map(nsd.values, *place, **STYLE), "rh"), on_flat("rh", nsd.vertex), atol=0.01
    )
    own = plot_map(nsd.values, *place, flat_map=nsd_flat_map(nsd.root, nsd.data.meta), **STYLE)
    np.testing.assert_allclose(found_at(own, "rh"), on_flat("rh", nsd.vertex), atol=0.025)


def test_a_vertex_lands_on_nsds_fsaverage_patch(nsd):
    voxels, meta = (
        pd.DataFrame({"roi": ["a"], "hemisphere": "lh", "vertex": 7}),
        FSAVERAGE | {"n_vertices": {"lh": N, "rh": N}},
    )
    figure = plot_map([1], voxels, meta, {}, flat_map=nsd_flat_map(nsd.root, meta), **STYLE)
    np.testing.assert_allclose(found_at(figure, "lh"), on_flat("lh", 7), atol=0.025)


POINTS = st.dictionaries(st.integers(1, 20), st.tuples(*[st.floats(-500, 500, width=32)] * 2), min_size=1)


@given(POINTS, st.lists(st.tuples(st.integers(0, 60), st.binary(max_size=5), st.integers(0, 5)), max_size=2))
def test_a_patch_reads_back_and_a_damaged_one_is_read_or_refused(tmp_path_factory, points, damage):
    path = tmp_path_factory.getbasetemp() / "fuzzed.patch.3d"
    write_patch(path, [code * (-1) ** code for code in points], points.values())
    flat = read_patch(path, 20)
    assert {row + 1: tuple(flat[row]) for row in np.flatnonzero(~np.isnan(flat[:, 0]))} == points
    for start, junk, lost in damage:
        for length in (lost, len(junk)):
            intact = path.read_bytes()
            path.write_bytes(intact[:start] + junk + intact[start + length :])
            try:
                assert (flat := read_patch(path, 20)).shape == (20, 2) and not (abs(flat) > 1000).any()
            except ValueError as error:
                assert path.name in str(error)
            path.write_bytes(intact)


@pytest.fixture(scope="module")
def cortex(tmp_path_factory):
    """pycortex with a store of its own, which links to the subject that it ships."""
    skip_unless(find_spec("cortex"), "needs pycortex")
    folder = tmp_path_factory.mktemp("pycortex")
    (subject := folder / "db" / "S1").mkdir(parents=True)
    for name in ("surfaces", "transforms"):
        (subject / name).symlink_to(Path(sys.prefix, "share/pycortex/db/S1", name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(folder))
        import cortex

        patch.setattr(cortex.db, "filestore", str(folder / "db"))
        cortex.db.reload_subjects()
        yield cortex


def test_a_planted_vertex_lands_on_pycortexs_flat_map(cortex):
    flat_map = pycortex_flat_map("S1", folds=False, height=256)
    points, faces = cortex.db.get_surf("S1", "flat", "rh")
    kept, vertex = np.unique(faces), faces[200_000, 0]
    near = kept[np.linalg.norm(points[kept] - points[vertex], axis=1) < 2]  # a pixel is wider than a vertex
    place = pd.DataFrame({"roi": "a", "hemisphere": "rh", "vertex": near}), {"n_vertices": flat_map.n_vertices}, {}
    image = plot_map(np.ones(len(near)), *place, flat_map=flat_map, **STYLE).axes[0].images[0]
    both, faces = cortex.db.get_surf("S1", "flat", merge=True, nudge=True)
    across, up = fraction(both[:, :2], flat_map.n_vertices["lh"] + vertex)
    np.testing.assert_allclose(red_pixels(image).mean(axis=0) / image.get_size(), [1 - up, across], atol=0.01)
    np.testing.assert_array_equal(np.flatnonzero(to_pycortex(np.ones(len(near)), *place, "S1").right == 1), near)


def test_a_planted_voxel_lands_where_pycortex_draws_it(cortex):
    flat_map = pycortex_flat_map("S1", "fullhead", folds=False, height=256)
    transform = json.loads(Path(cortex.db.filestore, "S1/transforms/fullhead/matrices.xfm").read_text())["coord"]
    xyz = nibabel.affines.apply_affine(transform, cortex.db.get_surf("S1", "fiducial", "lh")[0][5000]).round()
    place = pd.DataFrame([xyz], columns=list("xyz")).assign(roi="a"), {"volume_shape": [100, 100, 31]}, {}
    ours = red_pixels(plot_map([1], *place, flat_map=flat_map, **STYLE).axes[0].images[0])
    theirs, _ = cortex.quickflat.make_flatmap_image(to_pycortex([1], *place, "S1", "fullhead"), height=256, thick=3)
    np.testing.assert_allclose(ours.mean(axis=0), np.argwhere(theirs == 1).mean(axis=0), atol=1.5)
    with pytest.raises(ValueError, match=r"for a volume of \[100, 100, 31\]"):
        plot_map([1], place[0], {"volume_shape": [100, 100, 32]}, {}, flat_map=flat_map)
    with pytest.raises(ValueError, match="no transform nowhere for S1; choose from fullhead"):
        pycortex_flat_map("S1", "nowhere")


@pytest.fixture(scope="module")
def laid():
    return lay_on_cortex(ne.simulate(60, 30, rois={r"$\<b>$": "position", "=FFA": "colour"}, image_size=32))


def test_maps_are_small_and_keep_names_as_text(laid):
    figure = plot_map(laid.voxels.roi, laid.voxels, laid.meta, laid.arrays, r"$\x$", label=r"$\y$")
    assert figure.get_suptitle().endswith("(simulated data)")
    for kind in ("png", "pdf", "svg"):
        figure.savefig(saved := BytesIO(), format=kind, dpi=150)
        assert saved.tell() < 200_000


def test_data_without_places_get_one_line(small, cli, tmp_path):
    reason = why_no_map(small.voxels, small.meta, small.arrays)
    ne.fit(small, "ridge", out=tmp_path / "run", **RIDGE)
    assert cli("map", tmp_path / "run", "--out", tmp_path / "map.png", fails="do not say where") == f"Error: {reason}\n"
    assert "not fsaverage's" in why_no_map(small.voxels.assign(hemisphere="lh", vertex=0), {"space": "surface"}, {})
    assert not (tmp_path / "map.png").exists()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.floats(-9, 9) | st.just(np.nan)), min_size=1))
def test_a_place_takes_its_first_value(rows):
    voxels, expected = (
        pd.DataFrame(rows, columns=["x", "y", "value"]).assign(z=0),
        np.full((4, 3, 1), np.nan, np.float32),
    )
    for x, y, value in reversed(rows):
        expected[x, y] = expected[x, y] if np.isnan(value) else value
    np.testing.assert_array_equal(Positions(voxels, {"volume_shape": [4, 3, 1]}, {}).volume(voxels.value), expected)


def test_nibabel_reads_an_nsd_run_back(nsd, cli, tmp_path):
    run = ne.fit(nsd.data, "ridge", out=tmp_path / "run", **RIDGE).run
    assert run.voxels.voxel.duplicated().any()
    cli("export", tmp_path / "run", "--out", tmp_path / "scores.nii.gz", "--columns", "pcc,r2")
    image, once = nibabel.load(tmp_path / "scores.nii.gz"), ~run.voxels.voxel.duplicated()
    original = nibabel.load(next(nsd.root.rglob("floc-faces.nii.gz")))
    np.testing.assert_allclose(image.affine, original.affine)
    assert image.shape == (*original.shape, 2) and np.isfinite(image.get_fdata()).sum() == 2 * once.sum()
    found = image.get_fdata()[*run.voxels[list("xyz")][once].to_numpy().T]
    np.testing.assert_allclose(found, run.scores[["pcc", "r2"]][once], rtol=1e-6)

    export_map(nsd.values, run.voxels, run.config["data"], run.arrays, tmp_path / "planted.func.gii")
    assert np.flatnonzero(nibabel.load(tmp_path / "rh.planted.func.gii").agg_data() == 1).tolist() == [nsd.vertex]
    cli("map", tmp_path / "run", "--out", tmp_path / "own.pdf", "--nsd", nsd.root)
    assert (tmp_path / "own.pdf").read_bytes().startswith(b"%PDF")


def test_commands_take_any_table_of_voxels(laid, cli, tmp_path):
    ne.fit(laid, "ridge", out=(run := tmp_path / "run"), **RIDGE)
    (table := tmp_path / "mine.csv").write_text("voxel,index,note\n41,-2.5,b\n2,7,a\n")
    cli("export", run, "--values", table, "--out", tmp_path / "mine.func.gii")
    for side, voxel, value in [("lh", 2, 7), ("rh", 41, -2.5)]:
        image = nibabel.load(tmp_path / f"{side}.mine.func.gii")
        [array] = image.darrays
        assert array.data.shape == (N,) and array.data[laid.voxels.vertex[voxel]] == value == np.nansum(array.data)
        assert (array.meta["Name"], image.meta["AnatomicalStructurePrimary"][6]) == (
            "index (simulated)",
            side[0].upper(),
        )

    (tmp_path / "lh.mine.func.gii").unlink()
    cli("export", run, "--out", tmp_path / "mine.func.gii", fails="rh.mine.func.gii already exists")
    assert not (tmp_path / "lh.mine.func.gii").exists()
    cli("map", run, "--values", run / "predictions.npy", "--columns=0,1", "--out", picture := tmp_path / "map.png")
    assert Image.open(picture).width > 1000
    cli("map", run, "--out", picture, fails="already exists")
    cli("map", run, "--out", picture, "--overwrite", "--columns=nope", fails="no column nope")
    cli("map", run, "--out", picture, "--overwrite", "--views=slices", fails="no 'slices' view")
    cli("export", run, "--out", tmp_path / "a.nii", fails="no places in a volume")
    for text in ['"","voxel","Tuning"\n"1",2,0.5\n"2",41,NA\n', "Mine\n\nVoxel;tuning\n2;0,5\n41; \n"]:
        table.write_text(text)
        cli("export", run, "--values", table, "--out", tmp_path / "saved.gii", "--overwrite")
        [array] = nibabel.load(tmp_path / "lh.saved.gii").darrays
        assert array.data[laid.voxels.vertex[2]] == 0.5
    table.write_text("voxel,index\n1,1\n2,oops\n3,3\n")
    cli("export", run, "--values", table, "--out", tmp_path / "a.gii", fails="line 3: 'oops' is not a number")
    table.write_text("voxel,index\n999,1\n")
    cli("export", run, "--values", table, "--out", tmp_path / "a.gii", fails="has voxels that this run does not")
