"""Reports, read in a real browser."""

import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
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
    flags = "headless disable-quic no-first-run disable-background-networking disable-component-update"
    software_webgl = ["use-angle=swiftshader", "enable-unsafe-swiftshader"]
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        *flags.split(),
        *software_webgl,
        "disable-sync",
        f"user-data-dir={tmp_path_factory.mktemp('profile')}",
    ]:
        options.add_argument(f"--{flag}")
    if as_root:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent.trim())", selector
    )


def until(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(browser, 30, 0.05).until(lambda _: condition())


def visit(browser, page, width=390):
    """Open a page, and check that it is whole, needs nothing else, and fits a phone."""
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get(page.as_uri())
    assert errors(browser) == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 100 && image.alt)")
    leads_somewhere = "link => document.querySelector(link.hash).querySelector('figure, blockquote')"
    assert browser.execute_script(f"return [...document.links].every({leads_somewhere})")
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def errors(browser):
    return [line["message"] for line in browser.get_log("browser") if line["level"] == "SEVERE"]


def find(browser, selector):
    return browser.find_element("css selector", selector)


def chart(browser, selector):
    """The traces of a chart, once it has come into sight and is drawn."""
    figure = find(browser, selector)
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", figure)
    drawn = "return !stale.has(arguments[0]) && JSON.stringify(arguments[0].firstElementChild.data)"
    return json.loads(until(browser, lambda: browser.execute_script(drawn, figure)))


def choose(browser, menu, text):
    from selenium.webdriver.support.select import Select

    Select(find(browser, menu)).select_by_visible_text(text)


def saved(browser, selector, folder):
    """The file that a figure's button downloads."""
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
    find(browser, f"{selector} > .save").send_keys("\n")
    return until(browser, lambda: next((one for one in folder.glob("*.[cs][sv][vg]") if one.stat().st_size), None))


def read(page):
    """A page without its scripts."""
    return BeautifulSoup(page.read_text(encoding="utf-8").partition("</footer>")[0], "html.parser")


def cells(page, selector):
    return [cell.text.strip() for cell in page.select(selector)]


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


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The page of two models, two subjects, two seeds and a fit that failed; and its runs. One subject has a cortex."""
    folder, runs = tmp_path_factory.mktemp("study"), {}
    for subject in (1, 2):
        data = ne.simulate(200, 6, rois=dict.fromkeys(NAMES, "position"), image_size=16, subject=subject)
        data = lay_on_cortex(data) if subject == 1 else data
        for seed in (0, 1):
            runs["good", subject, seed] = write_run(folder / f"a{subject}{seed}", data, "good", 0.5, seed)
            runs["poor", subject, seed] = write_run(folder / f"b{subject}{seed}", data, "<i>poor", 3, seed)
    write_run(folder / "broken", data, "good", 1, 2)
    (folder / "broken" / "predictions.npy").write_text("")
    return ne.write_report(folder, folder, title=NAMES[0]), runs


@pytest.mark.xdist_group("browser")
def test_a_report_answers_first_and_can_be_sorted_chosen_from_and_saved(browser, study, tmp_path):
    page, runs = study
    mean = {key: run.scores.pcc.mean() for key, run in runs.items()}
    good, poor = ([(mean[model, s, 0] + mean[model, s, 1]) / 2 for s in (1, 2)] for model in ("good", "poor"))
    visit(browser, page)
    assert browser.title == NAMES[0] and not texts(browser, "main script, b, i")
    assert f"{np.mean(good) - np.mean(poor):+.3f} in r (95% interval" in find(browser, "#answer").text
    assert texts(browser, "#failed-fits tbody th")[0] == "broken"
    assert texts(browser, "#scores > .table thead th") == ["model", *NAMES, "all"]
    assert texts(browser, "#scores > .table td")[3].startswith(f"{np.mean(good):.3f} ± {np.std(good, ddof=1):.3f}")
    assert all("Simulated" in caption for caption in texts(browser, "#scores figcaption, #spread figcaption"))
    assert texts(browser, "#comparisons summary") == ["The top two", "Across subjects", "In each subject"]
    assert texts(browser, "#maps > p")[-1].startswith("subject 2: ")
    assert chart(browser, "#scores > .chart")[0]["x"][3] == pytest.approx(np.mean(good))
    assert set(NAMES[1:]) <= set(texts(browser, "#scores .ytick"))
    outside = "cell => cell.getBoundingClientRect().right > innerWidth"
    assert not browser.execute_script(f"return [...document.querySelectorAll('#comparisons td')].some({outside})")

    heading = find(browser, "#scores > .table thead th:last-child button")
    for order in (["good", "<i>poor"], ["<i>poor", "good"]):
        heading.send_keys("\n")
        assert texts(browser, "#scores > .table tbody th") == order

    compared = saved(browser, "#comparisons details:nth-of-type(2) .table", tmp_path / "table")
    table = pd.read_csv(compared)
    assert list(table.roi) == [*NAMES[:2], "'=1+1", "all"]
    assert table.difference.iloc[-1] == pytest.approx(np.mean(poor) - np.mean(good))
    drawing = " ".join(ElementTree.parse(saved(browser, "#scores > .chart", tmp_path / "chart")).getroot().itertext())
    assert all(part in drawing for part in ("Simulated data", "Pearson r", "<i>poor", f"{np.mean(good):.3f}"))
    assert ElementTree.parse(saved(browser, "#maps .picture", tmp_path / "map")).getroot().tag.endswith("svg")

    choose(browser, "#roi", "=1+1")
    assert chart(browser, "#scores > .chart")[0]["y"] == ["=1+1"]
    assert texts(browser, "#scores > .table thead th:not([hidden])") == ["model", "=1+1"]
    assert set(texts(browser, "#list tbody th:nth-child(2)")) == {"=1+1"}
    assert errors(browser) == []


@pytest.mark.xdist_group("browser")
def test_a_voxel_opens_by_keyboard_or_click_and_the_brain_turns_and_folded_parts_print(browser, study, tmp_path):
    from selenium.webdriver import ActionChains

    page, runs = study
    run, r = runs["good", 1, 0], (runs["good", 1, 0].scores.pcc + runs["good", 1, 1].scores.pcc) / 2
    visit(browser, page, 1100)
    find(browser, "#list tbody tr:nth-child(2) button").send_keys("\n")
    second = r.nlargest(2).index[1]
    assert browser.switch_to.active_element.get_attribute("id") == "view"
    assert f"its r is {r[second]:.3f}" in find(browser, "#facts").text
    points = chart(browser, "#fit")[1]
    for axis, values in {"x": run.responses[:, second], "y": run.predictions[:, second]}.items():
        np.testing.assert_allclose(points[axis], values, atol=np.ptp(values) / 500)

    chart(browser, "#cloud")
    ActionChains(browser, 0).click(find(browser, f"#cloud .points .point:nth-child({1 + r.idxmin()})")).perform()
    until(browser, lambda: find(browser, "#number").get_attribute("value") == str(r.idxmin()))
    rows = chart(browser, "#brain")[0]["customdata"]
    vertices = run.voxels.vertex + 10242 * (run.voxels.hemisphere == "rh")
    assert [rows[int(vertex)] for vertex in vertices] == list(range(len(vertices)))

    brain, camera = (
        find(browser, "#brain canvas"),
        "return document.querySelector('#brain .plot').layout.scene.camera.eye.x",
    )
    ActionChains(browser, 0).drag_and_drop_by_offset(brain, 60, 0).perform()
    until(browser, lambda: browser.execute_script(camera) != 0)

    link = find(browser, "#scores > .table thead button")
    browser.execute_script("scrollBy(0, arguments[0].getBoundingClientRect().top - 10); arguments[0].focus()", link)
    assert (
        browser.execute_script("return arguments[0].getBoundingClientRect().top", link)
        > find(browser, "nav").size["height"]
    )

    choose(browser, "#subject", "subject 2")
    assert not find(browser, "#brain").is_displayed() and errors(browser) == []
    skip_unless(shutil.which("pdftotext"), "needs pdftotext")
    (tmp_path / "page.pdf").write_bytes(b64decode(browser.print_page()))
    printed = subprocess.check_output(["pdftotext", tmp_path / "page.pdf", "-"], text=True)
    assert "MSE at unit variance" in printed and printed.count("epoch (dotted: kept)") == 2


def test_a_report_says_what_a_fit_used_and_what_was_recorded_from(cli, tmp_path):
    data = ne.simulate(60, 2, image_size=16)
    before, data.meta["noun"] = data.digest(), "neuron"
    assert data.digest() == before
    spaces = {name: np.random.default_rng(size).normal(size=(60, size)) for name, size in {"a": 2, "b": 3}.items()}
    ne.fit(data, "banded-ridge", features=spaces, out=tmp_path / "run")
    text = read(ne.write_report(tmp_path / "run", tmp_path)).text
    assert f"{len(data.train)} training images" in text and "a (Table); b (Table)" in text and "neuron's r" in text
    assert not any(words in text for words in ("voxel", "not set", "over seeds"))


def test_a_page_thins_its_voxels_to_stay_small_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("neural_encoding.report.writing._MOST_BYTES", 5.6e6)
    responses = np.random.default_rng(0).normal(size=(20, 4000))
    data = ne.Dataset.from_arrays(np.zeros((20, 8, 8, 3), np.uint8), responses, split=["train"] * 5 + ["test"] * 15)
    write_run(tmp_path / "run", data, "ridge", 1)
    page = ne.write_report(tmp_path / "run", tmp_path)
    assert page.stat().st_size < 5.6e6
    assert re.search(r"holds the responses of [\d,]+ of the 4,000 sites", page.read_text(encoding="utf-8"))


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
    assert texts(browser, "#scores > .table tbody th") == ["ridge", "resnet-fpf", "early", "late"]
    assert all(float(cell.split()[0]) > 0.1 for cell in texts(browser, "#scores > .table td"))
    assert texts(browser, "#scores summary")[1:] == ["201025", "190923"]
    assert "no noise ceiling" in texts(browser, "footer")[0]
    assert "imulated" not in texts(browser, "main")[0]


@pytest.mark.parametrize("n_test", [0, 1, 2, 20])
def test_runs_with_nothing_to_score_still_get_a_page(n_test, cli, tmp_path):
    split = ["test"] * n_test + ["train"] * (30 - n_test)
    data = ne.Dataset.from_arrays(np.zeros((30, 8, 8, 3), np.uint8), np.ones((30, 2)), split=split)
    runs = [tmp_path / name for name in ("first", "second")]
    for run, tune in zip(runs, (True, False)):
        write_run(run, data, "flat", 0, tune=tune)
    cli("report", *runs, "--out", tmp_path)
    page = read(tmp_path / "index.html").text
    assert "flat (tune=False)" in page and "0 of 2" in page and "nan" not in page and "No model has a score" in page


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
    assert re.search(r"\(n = 1\)[^<]* †</td>", page)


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
    page = read(tmp_path / "index.html")
    assert cells(page, "#answer p")[0].startswith("No model is clearly best")
    assert [cell.endswith("(tie)") for cell in cells(page, ".marked")] == [True, True]
    top_two = cells(page, "#comparisons details:first-of-type tbody :is(th, td)")
    assert set(top_two[1:3]) == {"equal", "as good"} and top_two[-1] == "tie"
    assert cells(page, "td").count("< 0.0001") == 4  # p and q of each against the poor one


def test_an_roi_called_all_stands_beside_the_overall_mean(cli, tmp_path):
    data = ne.simulate(200, 3, rois={"all": "position", "V1": "shape"}, image_size=16)
    run = write_run(tmp_path / "a", data, "good", [0.1] * 3 + [3] * 3)
    write_run(tmp_path / "b", data, "poor", 9)
    cli("report", tmp_path, "--out", tmp_path)
    page = read(tmp_path / "index.html")
    assert cells(page, "th.value")[:3] == ["all", "V1", "all ROIs"]
    means = [run.scores.pcc[:3].mean(), run.scores.pcc[3:].mean(), run.scores.pcc.mean()]
    assert [cell.split()[0] for cell in cells(page, "td")[:3]] == [f"{mean:.3f}" for mean in means]


def test_runs_are_named_by_their_feature_spaces_or_else_their_folders(cli, small, tmp_path):
    spaces = {"one": {"mine": {"digest": "1"}}, "two": {"mine": {"digest": "2"}}, "both": {"mine": {}, "cnn": {}}}
    for name, features in spaces.items():
        write_run(tmp_path / name, small, "net", 1, features=features, backbone=None, pretrained=False, nuisances=["a"])
    cli("report", *(tmp_path / name for name in spaces), "--out", tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert re.findall('scope="row".*?>(.*?)<', page)[:3] == ["net (one)", "net (two)", "net (features=mine+cnn)"]
    assert ">features.mine.digest<" in page and "Random weights" not in page
    assert "mean r over net (two)" in cli("compare", *(tmp_path / name for name in spaces), "--reference", "two")
