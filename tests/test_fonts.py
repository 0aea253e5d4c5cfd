"""Names in any script, and with any signs, in figures."""

import shutil
import subprocess
import warnings
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from conftest import skip_unless
from matplotlib.font_manager import fontManager
from PIL import Image

from neural_encoding.papers.plots.layers import plot_contributions
from neural_encoding.plots import fonts
from neural_encoding.plots.style import as_svg, label_categories, legend, new_figure, plain, save_figure

NAMES = ["梭状回面孔区", "しかく野", "시각피질"]


def labelled(names):
    figure = new_figure(6, 2, names[0])
    left, right = figure.subplots(1, 2)
    left.plot([0, 1], label=plain(names[-1]))
    label_categories(left, names)
    legend(figure, left)
    right.barh([plain(name) for name in names], 1)  # whose ticks have no text until they are drawn
    return figure


def heatmap(names):
    return plot_contributions(
        {names[0]: pd.DataFrame({"roi": names, "layer": "conv1", "share": 1, "simulated": False})}
    )


def pixels(figure):
    figure.savefig(png := BytesIO(), format="png")
    return np.asarray(Image.open(png))


@pytest.fixture
def fresh(monkeypatch):
    def forget():
        fonts._installed.cache_clear()
        fonts._cover.cache_clear()

    monkeypatch.setattr(fonts, "_reported", set())
    forget()
    yield
    forget()


@pytest.fixture
def cjk_font(fresh):
    found = subprocess.run("fc-list :lang=zh-cn:lang=ja:lang=ko", shell=True, capture_output=True)
    skip_unless(found.stdout, "needs a font such as fonts-noto-cjk")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("plot", [labelled, heatmap])
def test_each_letter_has_its_own_shape(cjk_font, plot):
    drawn = pixels(plot(NAMES))
    for index, name in enumerate(NAMES):  # as boxes, two letters of one script look alike
        assert not np.array_equal(
            pixels(plot([*NAMES[:index], name[1] + name[0] + name[2:], *NAMES[index + 1 :]])), drawn
        )


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_font_newer_than_matplotlibs_list_is_found_and_embedded(cjk_font, monkeypatch, tmp_path):
    skip_unless(shutil.which("pdftotext"), "needs pdftotext")
    monkeypatch.setattr(fontManager, "ttflist", [font for font in fontManager.ttflist if "mpl-data" in font.fname])
    save_figure(labelled(NAMES), tmp_path / "figure.pdf")
    read = subprocess.run(["pdftotext", tmp_path / "figure.pdf", "-"], capture_output=True, text=True)
    assert all(name in read.stdout for name in NAMES)
    assert not read.stderr


def test_without_a_font_it_says_so_once_and_leaves_the_text_to_the_browser(fresh, monkeypatch):
    monkeypatch.setattr(fonts, "findSystemFonts", list)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as heard:
        pixels(labelled(NAMES))
        pixels(heatmap(["枕叶", "시각"]))
        picture = as_svg(labelled(NAMES))
    assert ["fonts-noto-cjk" in str(one.message) for one in heard] == [True]
    assert all(f">{name}<" in picture.decode() for name in NAMES)


@pytest.mark.parametrize("plot", [labelled, heatmap])
def test_dollars_are_not_mathematics(plot, tmp_path):
    names = ["$a_{$", r"\$1 or $2$", "$x^2$"]
    save_figure(plot(names), tmp_path / "figure.svg")
    assert all(f">{name}<" in (tmp_path / "figure.svg").read_text(encoding="utf-8") for name in names)
