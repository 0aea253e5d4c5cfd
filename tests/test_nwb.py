"""NWB files in each layout, against spikes counted one by one."""

import sys
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image
from pynwb import NWBHDF5IO, NWBFile
from pynwb.base import ImageReferences, Images
from pynwb.epoch import TimeIntervals
from pynwb.image import ImageSeries, IndexSeries, RGBImage

import neural_encoding as ne

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(12, 6, 8, 3), dtype=np.uint8)
SHOWN = RNG.permutation(np.tile(np.arange(12), 3))
ONSETS = 1000 + 700 * np.arange(36)  # in whole milliseconds, so that the count below is exact
SPIKES = [RNG.choice(27_000, 1500, replace=False) // 10 * 10 for _ in range(3)]  # many lie on the edge of a bin
OBSERVED = [[(0, 30_000)], [(0, 5000), (5000, 9450), (12_000, 30_000)], [(3150, 20_000)]]
INVALID = (15_050, 15_200)
OPTIONS = {"window": (-0.1, 0.3), "bin": 0.1}


def counted(onsets, with_gaps=False):
    counts = np.zeros((len(onsets), 3, 4))
    for trial, unit, place in np.ndindex(counts.shape):
        start = onsets[trial] + 100 * (place - 1)
        counts[trial, unit, place] = sum(start <= spike < start + 100 for spike in SPIKES[unit].tolist())
        seen = (
            any(a <= t < b for a, b in OBSERVED[unit]) and t not in range(*INVALID) for t in range(start, start + 100)
        )
        if with_gaps and not all(seen):
            counts[trial, unit, place] = np.nan
    return counts


def recording(allen=False, with_gaps=False):
    nwb = NWBFile("simulated", "id", datetime(2020, 1, 1, tzinfo=UTC))
    group = nwb.create_electrode_group("probe", "probe", "brain", nwb.create_device(name="probe"))
    for number, location in enumerate(["V1", "V4", "IT"], 50):
        nwb.add_electrode(id=number, group=group, location=location)
    if allen:
        nwb.add_unit_column("peak_channel_id", "the electrode")
    for unit, row in enumerate([2, 0, 2]):
        more = {"peak_channel_id": 50 + row} if allen else {"electrodes": [row]}
        more |= {"obs_intervals": np.array(OBSERVED[unit]) / 1000} if with_gaps else {}
        nwb.add_unit(id=900 + unit, spike_times=SPIKES[unit] / 1000, **more)
    if with_gaps:
        nwb.add_invalid_time_interval(INVALID[0] / 1000, INVALID[1] / 1000)
    return nwb


def add_table(nwb, name, **columns):
    table = TimeIntervals(name=name, description=name)
    for column in columns:
        table.add_column(column, column)
    for row, onset in enumerate(ONSETS / 1000):
        table.add_row(start_time=onset, stop_time=onset + 0.25, **{key: cells[row] for key, cells in columns.items()})
    nwb.add_time_intervals(table)


def add_series(nwb, name="shown"):
    pictures = [RGBImage(name=f"{name}{11 - row}", data=pixels) for row, pixels in enumerate(PIXELS)]
    order = ImageReferences(name="order_of_images", data=pictures)
    nwb.add_stimulus_template(held := Images(name=f"{name}_images", images=pictures, order_of_images=order))
    index = SHOWN.astype("uint32")
    nwb.add_stimulus(IndexSeries(name=name, data=index, indexed_images=held, unit="N/A", timestamps=ONSETS / 1000))


@pytest.fixture
def save(tmp_path):
    def call(nwb):
        with NWBHDF5IO(tmp_path / "session.nwb", "w") as file:
            file.write(nwb)
        return tmp_path / "session.nwb"

    return call


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "pictures").mkdir()
    for row, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / f"pictures/scene_{row}.png")
    return tmp_path / "pictures"


def check(data, kept=slice(None), with_gaps=False):
    np.testing.assert_array_equal(data.trial_responses, counted(ONSETS[kept], with_gaps))
    np.testing.assert_array_equal(np.array(list(data.images))[data.trials.stimulus], PIXELS[SHOWN[kept]])
    assert list(data.times) == [-0.05, 0.05, 0.15, 0.25]
    assert list(data.voxels.roi) == ["IT", "V1", "IT"] and list(data.voxels.unit) == [900, 901, 902]


def test_an_index_series_with_gaps(cli, save, tmp_path):
    add_series(nwb := recording(with_gaps=True))
    cli("prepare", "nwb", save(nwb), "--window", -0.1, 0.3, "--bin", 0.1, "--out", tmp_path / "data.h5")
    check(data := ne.load_dataset(tmp_path / "data.h5"), with_gaps=True)
    assert 0.05 < np.isnan(data.trial_responses).mean() < 0.5 and data.meta["source"] == "nwb"


def test_a_table_of_names(save, pictures):
    names = [f"C:\\stimuli\\Scene_{row}.bmp" if row else "omitted" for row in SHOWN]
    split = np.where(SHOWN > 8, "test", "train")
    add_table(nwb := recording(), "trials", picture=names, block=SHOWN // 4, split=split, task=["fixate"] * 36)
    check(data := ne.read_nwb(path := save(nwb), pictures, **OPTIONS), SHOWN > 0)
    assert set(data.stimuli.image[data.test]) == {"scene_9.png", "scene_10.png", "scene_11.png"}

    whole = ne.read_nwb(path, pictures, window=(-0.1, 0.3), rois="it")
    np.testing.assert_array_equal(whole.trial_responses, data.trial_responses.sum(axis=2)[:, [0, 2]])
    with pytest.raises(ValueError, match="give --images"):
        ne.read_nwb(path, **OPTIONS)
    (pictures / "scene_3.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"Scene_3\.bmp is presented"):
        ne.read_nwb(path, pictures, **OPTIONS)


def test_frame_numbers_and_a_choice_of_tables(save, pictures):
    nwb = recording(allen=True)
    add_table(nwb, "natural_scenes_presentations", frame=np.where(SHOWN == 4, -1.0, SHOWN))
    add_table(nwb, "movie_presentations", frame=np.arange(36.0) % 5)
    nwb.add_stimulus_template(ImageSeries(name="stack", data=PIXELS.astype(float), unit="n/a", rate=1.0))
    with pytest.raises(ValueError, match="movie_presentations/frame, natural_scenes_presentations/frame"):
        ne.read_nwb(path := save(nwb), pictures, **OPTIONS)
    for images in (pictures, None):
        check(ne.read_nwb(path, images, stimulus="natural_scenes_presentations", **OPTIONS), SHOWN != 4)


def test_mistakes_are_named(cli, save, tmp_path, monkeypatch):
    nwb = recording()
    add_series(nwb, "faces")
    add_series(nwb, "scenes")
    command = ["prepare", "nwb", path := save(nwb), "--out", tmp_path / "data.h5", "--window", 0, 0.2]
    cli(*command, fails="choose with --stimulus from")
    cli(*command, "--stimulus", "places", fails="has nothing called places")
    cli(*command, "--bin", 50, fails="--bin is in seconds")
    check(ne.read_nwb(path, stimulus="scenes", **OPTIONS))
    path.write_bytes(path.read_bytes()[:5000])
    cli(*command, fails="Cannot read")
    monkeypatch.setitem(sys.modules, "pynwb", None)
    cli(*command, fails="[nwb]")
