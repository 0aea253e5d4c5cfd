"""From MNE's epochs to a run, its time courses, and back to MNE."""

import sys

import mne
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import neural_encoding as ne

pytestmark = pytest.mark.filterwarnings("ignore::neural_encoding.progress.NeuralEncodingWarning")
TIMES = np.arange(-1, 5) * 0.04
NETWORK = {"backbone": "test_convnext", "pretrained": False, "image_size": 32}


@pytest.fixture(scope="module")
def scenes():
    """Eight channels whose signal peaks at 80 ms."""
    return ne.simulate(160, 8, rois={"V1": "position"}, image_size=32, n_test=60, repeats=2, noise=0.3, times=TIMES)


def images_of(scenes):
    return dict(zip(scenes.stimuli.image, scenes.images))


def epochs_of(scenes, scales, **more):
    """Four EEG channels and four magnetometers."""
    info = mne.create_info(["Oz", "Cz", "T7", "T8", "01", "02", "03", "04"], 25, ["eeg"] * 4 + ["mag"] * 4)
    info.set_montage("biosemi32")
    info["dev_head_t"] = mne.Transform("meg", "head")
    for meg, eeg in zip(info["chs"][4:], info["chs"]):
        meg["loc"][:3] = 1.2 * eeg["loc"][:3]
    metadata = scenes.stimuli.iloc[scenes.trials.stimulus][["image", "split"]].assign(**more)
    values = scenes.trial_responses * np.repeat(scales, 4)[:, None]
    return mne.EpochsArray(values, info, tmin=TIMES[0], metadata=metadata, verbose="error")


@pytest.mark.parametrize("model", ["ridge", "banded-ridge"])
@pytest.mark.parametrize("more", [{}, {"session": np.arange(320) // 160}])
def test_volts_and_teslas_fit_like_unit_data(scenes, model, more):
    features = {"signal": scenes.responses[:, :, 3], "noise": np.random.default_rng(0).normal(size=(160, 5))}
    unit, small = (
        ne.fit(ne.read_epochs(epochs_of(scenes, scales, **more), images_of(scenes)), model, features=features)
        for scales in ([1, 1], [1e-6, 1e-13])
    )
    columns = ["pcc", "r2", "noise_ceiling"]
    np.testing.assert_allclose(small.run.scores[columns], unit.run.scores[columns], atol=2e-3)
    ours, theirs = (ne.time_course(fit, n_draws=50)[["pcc", "low", "high"]] for fit in (small, unit))
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    assert ne.latencies(small, n_draws=50).peak.tolist() == [0.08] * 3


def test_from_a_file_and_back(scenes, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for name, pixels in images_of(scenes).items():
        Image.fromarray(pixels).save(f"images/{name}.png")
    epochs = epochs_of(scenes, [1e-6, 1e-13]).drop([0, 7], verbose="error")
    epochs.save("s1-epo.fif", verbose="error")
    rois = ["--roi", "midline=Oz,Cz", "--roi", "back=Oz,01"]
    assert "8 voxels in midline, back" in cli(
        "prepare", "mne", "s1-epo.fif", "--images", "images", "--out", "s1.h5", *rois
    )
    cli("prepare", "mne", "s1.h5", "--images", "images", "--out", "no.h5", fails="s1.h5 is damaged, or is not")
    model = ne.fit("s1.h5", "ridge", out="run", **NETWORK)
    noise = np.random.default_rng(0).normal(size=(160, 5))
    ne.fit("s1.h5", "banded-ridge", features={"a": noise[:, :2], "b": noise[:, 2:]}, out="noise")
    (tmp_path / "s1.h5").unlink()

    cli("predict", "run", "images", "--out", "predicted-epo.fif")
    cli("predict", "run", "images", "--out", "predicted-epo.fif", fails="already exists")
    back = mne.read_epochs("predicted-epo.fif", verbose="error")
    assert (back.ch_names, back.get_channel_types()) == (epochs.ch_names, epochs.get_channel_types())
    assert back.metadata.image.tolist()[100:] == model.run.stimuli.image.tolist()
    np.testing.assert_allclose(back.times, TIMES)
    np.testing.assert_allclose(*([c["loc"][:3] for c in one.info["chs"]] for one in (back, epochs)), atol=1e-7)
    scales = np.repeat([1e-6, 1e-13], 4)[:, None]
    expected = np.delete(model.run.predictions, 1, axis=1)  # Oz is in two ROIs
    np.testing.assert_allclose(back.get_data()[100:] / scales, expected / scales, atol=0.02)
    assert [ax.get_ylabel() for ax in ne.plot_scalp(ne.to_evoked("run"), [0.08]).axes[:2]] == ["eeg", "mag"]

    cli("time-course", "noise", "run", "--out", "time.csv", "--draws", 100)
    cli("time-course", "run", "--out", "time.csv", fails="already exists")
    peaks = pd.read_csv("time.latencies.csv").query("roi == 'all'").set_index("model").peak
    assert peaks["ridge"] == 0.08 and np.isnan(peaks["banded-ridge"])
    [worse] = pd.read_csv("time.clusters.csv").query("reference == 'ridge' and roi == 'all' and p <= 0.05").itertuples()
    assert worse.mass < 0 and worse.start <= 0.08 <= worse.stop
    assert set(pd.read_csv("time.layers.csv").layer) == {"a", "b"} and Image.open("time.png").width > 500
    cli("report", "run", "noise", "--out", "report")
    assert 'alt="r over time for subject 1"' in (tmp_path / "report/index.html").read_text()


def test_without_mne_the_extra_is_named(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "mne", None)
    cli("prepare", "mne", "a-epo.fif", "--images", tmp_path, "--out", tmp_path / "a.h5", fails="neural_encoding[mne]")
