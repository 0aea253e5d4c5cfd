"""False-positive rates on null data, and users' text in tables and figures."""

import csv
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import skip_unless
from hypothesis import given
from hypothesis import strategies as st

from neural_encoding.analysis import statistics
from neural_encoding.analysis.scores import summarise, tidy_scores
from neural_encoding.analysis.tables import export_table, results_table
from neural_encoding.data.dataset import Dataset
from neural_encoding.data.images import as_images
from neural_encoding.data.simulation import simulate
from neural_encoding.models.run import Run
from neural_encoding.nets.backbone import Backbone
from neural_encoding.papers.layers import layer_contributions
from neural_encoding.papers.pairs import mean_distances, voxel_pairs, win_shares
from neural_encoding.papers.plots import layers, pairs, variance, words
from neural_encoding.papers.plots.fields import plot_attended_fields
from neural_encoding.plots import experiments, fields, scores
from neural_encoding.plots.style import save_figure

ODD = ["=1+1", r"$\oops$", "<b>&", "[a]_50%#~^{", "_x"]


def as_stated(passes, alpha=0.05):
    """Whether the rate of `passes` is within 3.3 standard errors of `alpha`."""
    print(f"rate {np.mean(passes):.4f} of {np.size(passes)}")
    return abs(np.mean(passes) - alpha) < 3.3 * (alpha * (1 - alpha) / np.size(passes)) ** 0.5


@pytest.mark.parametrize("n_images", [12, 113])
def test_permutation_test_on_noise(n_images):
    responses, predictions = np.random.default_rng(0).lognormal(size=(2, n_images, 10_000))
    responses[:3, ::2] = np.nan
    assert as_stated(statistics.permutation_test(responses, predictions, 1200) <= 0.05)


def test_permutation_test_is_not_misled_by_drift_in_the_responses():
    rng = np.random.default_rng(0)
    drifting, predictions = rng.normal(size=(2, 200, 5000))
    assert as_stated(statistics.permutation_test(drifting.cumsum(axis=0), predictions, 1000) <= 0.05)


def test_fdr_on_noise_finds_anything_in_one_study_of_twenty():
    responses, predictions = np.random.default_rng(0).normal(size=(2, 50, 5000))
    p = statistics.permutation_test(responses, predictions, 2000).reshape(1000, 5)
    assert as_stated([(statistics.fdr(study) <= 0.05).any() for study in p])


@given(st.integers(3, 30), st.integers(0, 1000), st.floats(0.01, 100), st.floats(-100, 100))
def test_p_values_ignore_units_and_are_never_zero(n_images, seed, gain, offset):
    responses, predictions = np.random.default_rng(seed).integers(4, size=(2, n_images, 3)).astype(float)
    p = statistics.permutation_test(responses, predictions, 100)
    np.testing.assert_array_equal(p, statistics.permutation_test(gain * responses + offset, predictions, 100))
    assert not ((p <= 0) | (p > 1)).any()


def made_up(model, seed=0, rois=ODD, n_images=40):
    signal = np.random.default_rng(0).normal(size=(n_images, len(rois)))
    voxels = pd.DataFrame({"voxel": range(len(rois)), "roi": rois, "noise_ceiling": np.nan})
    config = {"model": model, "settings": {"seed": seed}, "data": {"simulated": True}}
    predictions = signal + np.random.default_rng([seed, len(model)]).normal(size=signal.shape)
    return Run(config, voxels, pd.DataFrame({"image": range(n_images)}), signal, predictions)


def test_a_voxel_planted_in_the_first_layer_credits_it():
    images, backbone = simulate(300, image_size=32).images, Backbone("resnet18.a1_in1k", True, 32)
    net, pixels = backbone.net, backbone.normalise(torch.from_numpy(images.resized(32)) / 255)
    features = torch.nn.functional.adaptive_avg_pool2d(net.bn1(net.conv1(pixels)).relu(), 2).flatten(1).numpy()
    data = Dataset.from_arrays(images, features @ np.random.default_rng(0).normal(size=(256, 6)))
    assert layer_contributions(data, backbone, max_features=256).set_index("layer").share["conv1"] > 0.8


def test_runs_without_a_voxel_in_common_are_not_paired_in_silence():
    first, second = made_up("a"), made_up("b")
    second.voxels["voxel"] += 10
    with pytest.raises(ValueError, match="no scored voxel of one subject in common"):
        voxel_pairs(tidy_scores([first, second]), "a", "b", 0.1)


@pytest.fixture
def odd_runs():
    return [made_up(model, seed) for model in ODD[:2] for seed in (0, 1)]


def test_text_stays_text_in_csv_and_html(odd_runs, tmp_path):
    shown = export_table(results_table(odd_runs, ["pcc"], ODD[0]), tmp_path, "table").to_html()
    assert "<b>" not in shown
    assert "&lt;b&gt;&amp;" in shown
    header, first, _ = csv.reader((tmp_path / "table.csv").read_text().splitlines())
    assert header[2:7] == ["'=1+1", *ODD[1:]]
    assert first[1] == "'=1+1"
    assert first[-1].startswith("Simulated data. Mean ± s.d. across seeds.")


def test_text_stays_text_through_latex(tmp_path):
    skip_unless(shutil.which("pdflatex") and shutil.which("pdftotext"), "needs pdflatex and pdftotext")
    names = [*ODD[:3], "[a]50%#{", "*x", r"\input{nothing}"]
    export_table(pd.DataFrame({"roi": names, "a_b ~^": 0.5}), tmp_path, "table")
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "page"], cwd=tmp_path, check=True, input=b"")
    printed = subprocess.check_output(["pdftotext", "-layout", "page.pdf", "-"], cwd=tmp_path, text=True)
    assert [line.split()[0] for line in printed.splitlines() if "0.500" in line] == names


def odd_figures(runs):
    (first, second), table = ODD[:2], tidy_scores(runs)
    image, grid = np.zeros((8, 8, 3), np.uint8), np.ones((2, 2))
    paired = voxel_pairs(table, first, second, 0.1)
    one_fit = table[: len(ODD)].assign(unique_first=0.1, unique_second=0.2, layer=second, share=1.0)
    return [
        scores.plot_scores(summarise(table)),
        pairs.plot_pairs(paired, first, second, 0.1),
        pairs.plot_pair_differences(paired, first, second),
        pairs.plot_win_shares(win_shares(paired), first, second, True),
        pairs.plot_distances(mean_distances(paired), first, second),
        variance.plot_unique_variance(one_fit, first, second, True),
        layers.plot_contributions({second: one_fit}),
        layers.plot_layer_curves({second: one_fit}),
        fields.plot_attention([image], [([*ODD, "<end>"], np.ones((6, 2, 2)))], True),
        plot_attended_fields([image], dict.fromkeys(ODD, grid), dict.fromkeys(ODD, grid[None]), True),
        words.plot_clouds([[(name, pd.Series(1, ODD), pd.Series(dtype=float)) for name in ODD]], simulated=True),
    ]


def test_text_stays_text_in_figures(odd_runs, tmp_path):
    for number, figure in enumerate(odd_figures(odd_runs)):
        save_figure(figure, tmp_path / f"{number}.svg")
        texts = [text.text for text in ElementTree.parse(tmp_path / f"{number}.svg").findall(".//{*}text")]
        assert set(ODD) <= set(texts), figure.get_suptitle()
        assert figure.get_suptitle().endswith("(simulated data)")


@pytest.mark.parametrize("shape", [(24, 48), (60, 20)])
def test_pictures_keep_the_shape_of_their_images(shape):
    data, grid, field = simulate(2, 2, image_size=16), np.ones((7, 7)), np.ones((shape[0] // 4, shape[1] // 4))
    pixels = data.images.resized(shape)
    ranking = pd.DataFrame({"rank": [1, 2], "image": ["a", "b"], "row": [0, 1], "response": 0.0})
    for figure in [
        fields.plot_attention(pixels, [(["a", "<end>"], np.stack([grid, grid]))] * 2),
        fields.plot_recovery(data.voxels, np.stack([field] * 6), np.zeros((6, 2))),
        plot_attended_fields(pixels, {"a": field}, {"a": np.stack([grid, grid])}),
        experiments.plot_ranking(ranking, as_images(pixels)),
        experiments.plot_attribution(as_images(pixels), np.stack([field, field])),
    ]:
        figure.draw_without_rendering()
        boxes = [shown.get_window_extent() for ax in figure.axes for shown in ax.images]
        assert boxes and np.allclose([abs(box.height / box.width) for box in boxes], shape[0] / shape[1], rtol=0.02)
    centres = data.voxels.rename(columns=lambda name: name.replace("true_", "field_"))
    assert experiments.plot_coverage(centres, shape=shape).axes[0].get_ylim()[1] == shape[0] / shape[1] / 2
