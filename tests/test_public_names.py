"""What `ne` offers: the function of each command, objects that show themselves, and the reference."""

import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup

import neural_encoding as ne
from neural_encoding.cli.console import app

NOTEBOOKS = Path(__file__).parents[1] / "nbs"
FUNCTIONS = {
    "demo": "run_demo",
    "fit": "fit",
    "predict": "predict",
    "caption": "caption",
    "study": "run_study",
    "report": "write_report",
    "compare": "compare_folders",
    "learning-curve": "learning_curve",
    "time-course": "analyse_time",
    "map": "map_run",
    "export": "export_run",
    "rank": "rank_images",
    "contrast": "contrast_images",
    "fields": "map_fields",
    "attribute": "attribute_pixels",
    "synthesise": "synthesise_images",
    "algonauts write": "write_submission",
    "algonauts score": "score_submission",
    "info": "dataset_info",
    "models": "list_models",
    "cache": "cache_usage",
    "prepare subjects": "combine",
    "prepare mne": "read_epochs",
}


def commands(group, prefix=""):
    for command in group.registered_commands:
        yield prefix + (command.name or command.callback.__name__.replace("_", "-")), command.callback
    for inner in group.registered_groups:
        yield from commands(inner.typer_instance, f"{inner.name} ")


def test_each_command_calls_a_public_function(cli):
    cli("--version")  # which registers the commands
    for command, callback in commands(app):
        usual = "download" if command.startswith("download") else command.replace("prepare ", "read_")
        assert (name := FUNCTIONS.get(command, usual.replace("-", "_"))) in ne.__all__, command
        assert re.search(rf"{name}\b", inspect.getsource(callback).partition(") -> None:")[2]), command


def test_the_reference_has_every_name_and_links_to_its_notebook(capsys):
    runpy.run_path(str(NOTEBOOKS / "api.qmd.py"))
    page = capsys.readouterr().out
    assert sorted(re.findall(r"^## ne\.(\w+)", page, re.MULTILINE)) == sorted(ne.__all__)
    assert set(ne.__all__) < set(dir(ne))
    assert "### ne.Model.predict" in page and "image_size=" in page.partition("## ne.Network")[2].split("```")[1]
    assert all((NOTEBOOKS / link).exists() for link in re.findall(r"source\]\((.*)\)", page))


@pytest.mark.parametrize("times", [None, [0, 0.1, 0.2]])
def test_objects_show_themselves_and_users_text_stays_text(times):
    rng, text = np.random.default_rng(0), "<img src=x onerror=alert(1)>"
    x, shape = rng.normal(size=(100, 2)), (100, 2, 3) if times else (100, 2)
    responses = rng.normal(size=shape)
    (responses[..., 1] if times else responses)[:] = x
    data = ne.Dataset.from_arrays(rng.random((100, 8, 8, 3)), responses, rois=[text, "V1"], times=times, meta={text: 1})
    model = ne.Model(x)
    assert "not fitted" in model._repr_html_()
    for thing in (data, ne.dataset_info(data), model.fit(data), model.run):
        page = BeautifulSoup(thing._repr_html_(), "html.parser")
        assert not page.find("img")
        assert page.find("td").text == text
    cells = dict(zip(*([cell.text for cell in page.find_all(tag)] for tag in ("th", "td"))))
    assert (cells["pcc"], cells.get("time")) == ("1.000", "0.100" if times else None)
