"""Write every table and figure of a paper from a study of configs/atten-rf.toml or configs/icfvem.toml.

    python scripts/paper_figures.py results --out paper [--layers layers.h5] [--only table-2] [--set THRESHOLD=0.1]

It runs the notebooks of nbs/8_papers, with the study's runs in their first cells.
"""

import json
import sys
from ast import literal_eval
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from neural_encoding.analysis.scores import require_name, study_fits
from neural_encoding.cli.console import parse_assignments
from neural_encoding.papers.fits import study_runs
from neural_encoding.progress import say

NOTEBOOKS = Path(__file__).parents[1] / "nbs" / "8_papers"
Choices = dict[str, Any]


def cells_of(name: str) -> list[str]:
    """The code of the notebook for `name`, such as `atten-rf-table-2`."""
    [path] = NOTEBOOKS.glob(f"[0-9][0-9]_{name.replace('-', '_')}.ipynb")
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def defaults_of(name: str) -> Choices:
    exec(cells_of(name)[0], {}, choices := Choices())
    return choices


def run_notebook(name: str, choices: Choices) -> None:
    """Run a notebook with `choices` in place of its first cell's."""
    variables = defaults_of(name) | choices
    for source in cells_of(name)[1:]:
        exec(source, variables)


def first_run(study: Path, model: str, roi: str | None = None) -> Choices:
    return dict(zip(["RUN", "DATA"], next(iter(study_runs(study, model, roi=roi).items()))))


def atten_rf(study: Path, layers: Path | None) -> dict[str, Callable[[], Choices]]:
    """Figures of one subject show the first, and those of one fit its EBA, as the paper does."""
    subject = study_fits(study).subject.iloc[0]

    def by_roi(model: str) -> dict[Path, Path]:
        return study_runs(study, model, subject)

    def pairs() -> Choices:
        ours, theirs = by_roi("atten-rf"), by_roi("resnet-fpf")
        return {"PAIRS": dict(zip(ours, theirs)), "DATA": next(iter(ours.values()))}

    def depths() -> Choices:
        if layers is None:
            raise ValueError("It needs --layers, a dataset with early and late ROIs: see configs/atten-rf.toml")
        return {"DATA": layers, "BACKBONES": ["resnet101.tv_in1k", "resnet101_clip.openai"], "IMAGE_SIZE": 256}

    scored = ["table-2", "table-3", "figure-4", "figure-5", "figure-9", "figure-11"]
    return dict.fromkeys(scored, lambda: Choices(RUNS=study)) | {
        "table-1": lambda: {"DATASETS": list(dict.fromkeys(study_runs(study, "atten-rf").values()))},
        "figure-1": lambda: first_run(study, "atten-rf", "EBA"),
        "figure-2": lambda: {"RUN": first_run(study, "atten-rf", "EBA")["RUN"]},
        "figure-3": lambda: {"DATA": first_run(study, "atten-rf")["DATA"]},
        "figure-6": pairs,
        "figure-7": lambda: {"FITS": by_roi("atten-rf")},
        "figure-10": depths,
        "figure-8": lambda: {"FITS": by_roi("atten-rf")},  # last, since it fits a control for each ROI
    }


def icfvem(study: Path) -> dict[str, Callable[[], Choices]]:
    groups: dict[tuple[int, ...], Callable[[], Choices]] = {
        (1, 2): lambda: first_run(study, "icfvem"),
        (3,): lambda: {"FITS": study_runs(study, "cnn-romp")},
        (4, 5, 6): lambda: {"RUNS": study},
        (7, 8, 9, 10): lambda: {"FITS": study_runs(study, "icfvem")},
    }
    return {f"figure-{number}": choose for numbers, choose in groups.items() for number in numbers}


def write_paper(
    study: Path, out: Path, layers: Path | None = None, only: list[str] | None = None, changes: Choices | None = None
) -> dict[str, str]:
    """Returns, for each table or figure that could not be made, why not."""
    models, changes = set(study_fits(study).model), changes or {}
    if not (paper := next((name for name in ("atten-rf", "icfvem") if name in models), None)):
        raise ValueError(f"{study} has neither atten-rf nor icfvem among its models")
    wanted = atten_rf(study, layers) if paper == "atten-rf" else icfvem(study)
    for part in only or []:
        require_name(part, wanted, "table or figure")
    names = {f"{paper}-{part}": choose for part, choose in wanted.items() if not only or part in only}
    for key in changes:
        require_name(key, (known for name in names for known in defaults_of(name)), "choice")
    for path in out.glob(f"{paper}-*") if not only else ():
        raise FileExistsError(f"{path} is there already; choose another folder, or name what is missing with --only")
    failures = {}
    for name, choose in names.items():
        say(name)
        try:
            run_notebook(name, choose() | changes | {"OUT": out})
        except (OSError, ValueError) as error:  # the others may not need what this one lacks
            failures[name] = str(error)
    return failures


def value_of(text: str) -> Any:
    try:
        return literal_eval(text)
    except SyntaxError, ValueError:
        return text


def main(
    study: Annotated[Path, typer.Argument(help="The folder of a finished study.")],
    out: Annotated[Path, typer.Option(help="The folder for the PDF, SVG, CSV and LaTeX files.")],
    layers: Annotated[Path | None, typer.Option(help="For Atten-RF's Figure 10: a dataset with V1 to FFA.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Just this one, such as table-2 or figure-4.")] = None,
    set_: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A choice of the notebooks' first cells.")
    ] = None,
) -> None:
    """Write the tables and figures of the paper whose study this is."""
    try:
        changes = {key: value_of(text) for key, text in parse_assignments(set_).items()}
        failures = write_paper(study, out, layers, only, changes)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    if failures:
        sys.exit("\n".join(f"Error in {name}: {cause}" for name, cause in failures.items()))
    print(f"Tables and figures: {out}")


if __name__ == "__main__":
    typer.run(main)
