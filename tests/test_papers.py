"""The papers' notebooks with a user's own runs in the first cell. `nbdev-test` runs them without."""

import json
from pathlib import Path

import pandas as pd
import pytest

import neural_encoding as ne

PAPERS = Path(__file__).parents[1] / "nbs" / "8_papers"


def run_notebook(name, **choices):
    """Runs a notebook with `choices` in place of its first cell's, and returns its variables."""
    cells = json.loads((PAPERS / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    first, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(first, variables := {})
    assert choices.keys() <= variables.keys()
    variables |= choices
    for source in others:
        exec(source, variables)
    return variables


@pytest.fixture
def study(cli, folder, tmp_path):
    (tmp_path / "study.toml").write_text(
        'datasets = ["recording"]\nmodels = ["ridge"]\nper_roi = true\n'
        '[settings]\nbackbone = "test_resnet"\npretrained = false\nimage_size = 32\nlayers = ["layer1"]\n'
        '[variants.deep]\nmodel = "ridge"\nlayers = ["layer3"]\nrois = ["simulated-shape"]\n'
    )
    cli("study", tmp_path / "study.toml", "--out", tmp_path / "study")
    return tmp_path / "study"


def test_a_study_gives_a_table_and_a_figure(study, tmp_path):
    out = tmp_path / "paper"
    for name in ("02_atten_rf_table_2", "07_atten_rf_figure_4"):
        run_notebook(name, RUNS=study, MODELS=["deep", "ridge"], OUT=out)
    table = pd.read_csv(out / "atten-rf-table-2.csv", dtype=str).set_index(["metric", "model"])
    fits = pd.read_csv(study / "fits.csv").set_index("model")
    expected = ne.read_run(study / fits.folder["deep"]).scores.pcc.mean()
    assert list(table) == ["simulated-shape", "note"]
    assert table["simulated-shape"]["pcc", "deep"] == f"{expected:.3f}"
    assert {path.suffix for path in out.glob("atten-rf-figure-4a.*")} == {".pdf", ".svg"}
    with pytest.raises(ValueError, match="No run is called 'atten-rf'; choose from"):
        run_notebook("07_atten_rf_figure_4", RUNS=study)
