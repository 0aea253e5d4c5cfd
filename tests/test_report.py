"""Reports, read in a real browser."""

import os
import re
import shutil
from base64 import b64decode

import numpy as np
import pandas as pd
import pytest
from conftest import skip_unless

import neural_encoding as ne
from neural_encoding.data.cortex import lay_on_cortex
from neural_encoding.models.run import Run
from neural_encoding.models.run_folder import claim

NAMES = ["<script>document.title='x'</script>", r"$\oops$ & <b>", "=1+1"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("google-chrome") or shutil.which("chromium"), shutil.which("chromedriver")
    skip_unless(chromium and driver, "needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*flags.split(), "disable-sync", f"user-data-dir={tmp_path_factory.mktemp('profile')}"]:
        options.add_argument(f"--{flag}")
    if as_root:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent.trim())", selector
    )


def visit(browser, page):
    """Open a page, and check that it is whole, needs nothing else, and fits a phone."""
    browser.set_window_size(420, 800)
    browser.get(page.as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 100 && image.alt)")
    assert browser.execute_script("return [...document.links].every(link => document.querySelector(link.hash))")
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def write_run(folder, data, model, noise, seed=0, **settings):
    """A run whose predictions are the test responses plus noise."""
    responses, rng = data.responses[data.test], np.random.default_rng([seed, len(model)])
    config = {"format": 1, "model": model, "settings": settings | {"seed": seed}, "data": data.meta, "fingerprint": "x"}
    predictions = (responses + noise * rng.normal(size=responses.shape)).astype(np.float32)
    history = pd.DataFrame({"epoch": [1, 2], "loss": [1, 0.5], "val_loss": [1, 0.8]}) if model == "good" else None
    run = Run(config, data.voxels, data.stimuli.iloc[data.test], responses, predictions, history, data.arrays)
    with claim(folder, config) as claimed:
        claimed.finish(run, {}, {})
    return run


@pytest.mark.xdist_group("browser")
def test_a_report_shows_its_runs_and_keeps_names_as_text(cli, browser, tmp_path):
    rois, means = dict.fromkeys(NAMES, "position"), []
    for subject in (1, 2):
        data = ne.simulate(200, 6, rois=rois, image_size=16, subject=subject)
        data = lay_on_cortex(data) if subject == 1 else data
        good = [write_run(tmp_path / "runs" / f"a{subject}{seed}", data, "good", 0.5, seed) for seed in (0, 1)]
        means.append(np.mean([run.scores.pcc.mean() for run in good]))
        for seed in (0, 1):
            write_run(tmp_path / "runs" / f"b{subject}{seed}", data, "<i>poor", 3, seed)
    cli("report", tmp_path / "runs", "--out", tmp_path, "--title", NAMES[0])
    visit(browser, tmp_path / "index.html")

    assert browser.title == NAMES[0]
    assert not texts(browser, "script, b, i")
    assert texts(browser, "#scores > figure thead th") == ["", *NAMES, "all"]
    assert texts(browser, "#scores > figure .marked")[3].startswith(
        f"{np.mean(means):.3f} ± {np.std(means, ddof=1):.3f}"
    )
    assert "s.d. across 2 subjects" in texts(browser, "#scores figcaption")[0]
    assert all("Simulated" in caption for caption in texts(browser, "section:not(#fits) figcaption"))
    assert texts(browser, "#comparisons summary") == ["The top two", "Across subjects", "In each subject"]
    assert [len(texts(browser, f"#{name} img")) for name in ("noise-ceiling", "maps", "training")] == [1, 1, 2]
    assert texts(browser, "#maps > p")[-1].startswith("subject 2: ")

    fits = browser.find_element("css selector", "#fits details:last-of-type")
    assert not fits.find_element("tag name", "table").is_displayed()
    fits.find_element("tag name", "summary").click()
    assert len(fits.find_element("tag name", "tbody").text.splitlines()) == 8


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_a_study_of_four_models_on_real_recordings_opens_in_a_browser(cli, browser, recordings, tmp_path):
    (tmp_path / "study.toml").write_text(f"""
        datasets = ["{recordings}/v4/201025", "{recordings}/v4/190923"]
        models = ["ridge", "resnet-fpf"]
        [settings]
        backbone = "resnet18.a1_in1k"
        image_size = 32
        max_features = 512
        layers = ["layer3"]
        epochs = 2
        tune = false
        [variants]
        early = {{ model = "ridge", layers = ["layer1"] }}
        late = {{ model = "ridge", layers = ["layer4"] }}
    """)
    assert "8 fits: 8 done" in cli("study", tmp_path / "study.toml", "--out", tmp_path)
    visit(browser, tmp_path / "index.html")
    assert texts(browser, "#scores > figure tbody th") == ["ridge", "resnet-fpf", "early", "late"]
    assert all(float(cell.split()[0]) > 0.1 for cell in texts(browser, "#scores > figure td"))
    assert texts(browser, "#scores summary")[1:] == ["201025", "190923"]
    assert "no noise ceiling" in texts(browser, "#noise-ceiling p")[0]
    assert "imulated" not in browser.page_source


@pytest.mark.parametrize("n_test", [0, 1, 2, 20])
def test_runs_with_nothing_to_score_still_get_a_page(n_test, cli, tmp_path):
    split = ["test"] * n_test + ["train"] * (30 - n_test)
    data = ne.Dataset.from_arrays(np.zeros((30, 8, 8, 3), np.uint8), np.ones((30, 2)), split=split)
    runs = [tmp_path / name for name in ("first", "second")]
    for run, tune in zip(runs, (True, False)):
        write_run(run, data, "flat", 0, tune=tune)
    cli("report", *runs, "--out", tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert "flat (tune=False)" in page and "0 of 2" in page and ">nan" not in page


def test_a_ragged_grid_on_nsd_is_set_beside_the_published_values(cli, tmp_path):
    for subject in (1, 2):
        data = ne.simulate(200, 3, rois={"FFA": "shape", "EBA": "shape"}, image_size=16, subject=subject)
        data.meta = {"source": "nsd", "subject": subject}
        cells = [("atten-rf", roi, seed) for roi in ("FFA", "EBA") for seed in (0, 1)]
        cells += [("resnet-fpf", "FFA", 0), ("resnet-fpf", "EBA", 1)] + [("ridge", "EBA", 0)] * (subject == 1)
        for model, roi, seed in cells:
            write_run(tmp_path / f"{model}-{subject}-{roi}-{seed}", data.select_rois(roi), model, 1, seed)
    cli("report", tmp_path, "--out", tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert page.count(" (0.696)</td>") == 1  # the paper's r for Atten-RF in EBA
    assert "How the protocols differ" in page
    assert "(n = 1) †</td>" in page


def test_report_refuses_what_is_not_a_run(cli, small, tmp_path):
    cli("report", tmp_path, "--out", tmp_path, fails="is not a run")
    write_run(tmp_path / "run", small, "good", 1)
    cli("report", tmp_path / "run", "--out", tmp_path, "--reference", "best", fails="choose a reference from good")
    assert not (tmp_path / "index.html").exists()


def test_a_tie_is_a_tie_and_the_top_two_are_compared(cli, tmp_path):
    data = ne.simulate(400, 3, rois={"V1": "position"}, image_size=16, n_test=200)
    for model, noise in {"poor": 3, "equal": 1, "as good": 1}.items():
        write_run(tmp_path / model, data, model, noise)
    cli("report", *(tmp_path / model for model in ("poor", "equal", "as good")), "--out", tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert [cell.endswith("(tie)") for cell in re.findall('<td class="marked">(.*?)<', page)] == [True, True]
    top_two = re.findall(">([^<>\n]+)</t[hd]>", page.partition("The top two")[2].partition("</table>")[0])[-8:]
    assert set(top_two[1:3]) == {"equal", "as good"} and top_two[-1] == "tie"
    assert page.count(">&lt; 0.0001</td>") == 4  # p and q of each against the poor one


def test_an_roi_called_all_stands_beside_the_overall_mean(cli, tmp_path):
    data = ne.simulate(200, 3, rois={"all": "position", "V1": "shape"}, image_size=16)
    run = write_run(tmp_path / "a", data, "good", [0.1] * 3 + [3] * 3)
    write_run(tmp_path / "b", data, "poor", 9)
    cli("report", tmp_path, "--out", tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert re.findall('class="value">(.*?)<', page)[:3] == ["all", "V1", "all ROIs"]
    means = [run.scores.pcc[:3].mean(), run.scores.pcc[3:].mean(), run.scores.pcc.mean()]
    assert re.findall(r"<td.*?>([\d.]+)", page)[:3] == [f"{mean:.3f}" for mean in means]


def test_runs_are_named_by_their_feature_spaces_or_else_their_folders(cli, small, tmp_path):
    spaces = {"one": {"mine": {"digest": "1"}}, "two": {"mine": {"digest": "2"}}, "both": {"mine": {}, "cnn": {}}}
    for name, features in spaces.items():
        write_run(tmp_path / name, small, "net", 1, features=features, backbone=None, pretrained=False, nuisances=["a"])
    cli("report", *(tmp_path / name for name in spaces), "--out", tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert re.findall('scope="row".*?>(.*?)<', page)[:3] == ["net (one)", "net (two)", "net (features=mine+cnn)"]
    assert ">features.mine.digest<" in page and "Random weights" not in page
    assert "less that of net (two)" in cli("compare", *(tmp_path / name for name in spaces), "--reference", "two")


@pytest.mark.xdist_group("browser")
def test_a_name_that_no_font_here_has_stays_text_in_pictures(cli, browser, tmp_path):
    name = "梭状回\U000f0000"  # the last is for private use
    write_run(tmp_path / "a", ne.simulate(200, 3, rois={name: "position", "V1": "shape"}, image_size=16), "poor", 1)
    cli("report", tmp_path / "a", "--out", tmp_path)
    visit(browser, tmp_path / "index.html")
    kind, _, picture = browser.find_element("css selector", "#scores img").get_attribute("src").partition(";base64,")
    assert kind == "data:image/svg+xml" and f">{name}<" in b64decode(picture).decode()
