"""Every test that we report holds its level on a null with correlated voxels, and finds a planted effect."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import neural_encoding as ne
from neural_encoding.analysis.scores import gather, significance, summarise, tidy_scores
from neural_encoding.analysis.tables import results_table
from neural_encoding.models.run import Run
from neural_encoding.models.run_folder import claim
from neural_encoding.report.results import Results

STUDIES, WIDTH = 300, 4  # each ROI is a study of its own, with this many voxels
GROUPS = {
    "few images": np.arange(8),
    "many images": np.arange(100),
    "groups": np.arange(96) // 6,
    "uneven groups": np.repeat(range(22), [25, 15, *[2] * 20]),
}


def holds(p, studies=STUDIES):
    """Whether the rate of p <= 0.05 is at most 2.5 standard errors over 0.05."""
    print(f"rate {(rate := np.mean(p <= 0.05)):.3f}")
    return not np.isnan(p).any() and rate < 0.05 + 2.5 * (0.05 * 0.95 / studies) ** 0.5


def noise(rng, groups):
    """Of unit variance, and mostly shared by the voxels of a study and by the images of a group."""

    def rows(n):
        return 0.8 * rng.normal(size=(n, STUDIES)).repeat(WIDTH, axis=1) + 0.6 * rng.normal(size=(n, STUDIES * WIDTH))

    return 0.8 * rows(groups.max() + 1)[groups] + 0.6 * rows(len(groups))


def run_of(model, responses, predictions, seed=0, subject=1, rois=None, **stimuli):
    n, n_voxels = responses.shape
    rois = (np.arange(n_voxels) // WIDTH).astype(str) if rois is None else rois
    voxels = pd.DataFrame({"voxel": range(n_voxels), "roi": rois, "noise_ceiling": np.nan})
    config = {"format": 1, "model": model, "settings": {"seed": seed}, "data": {"subject": subject}, "fingerprint": "x"}
    config |= {"folds": len(set(stimuli["fold"]))} if "fold" in stimuli else {}
    return Run(
        config, voxels, pd.DataFrame({"image": [f"{i}.png" for i in range(n)], **stimuli}), responses, predictions
    )


def studies(runs, **options):
    return ne.compare(runs, **options).query("roi != 'all'")


@pytest.mark.parametrize("metric", ["pcc", "r2"])
@pytest.mark.parametrize("design", GROUPS)
def test_equally_good_models(design, metric):
    rng, groups = np.random.default_rng(0), GROUPS[design]
    responses, first, second = noise(rng, groups) + [noise(rng, groups) for _ in range(3)]
    runs = [run_of(name, responses, its, group=groups) for name, its in {"a": first, "b": second}.items()]
    assert holds(studies(runs, metric=metric).p)


@pytest.mark.parametrize("design", ["many images", "groups"])
def test_a_better_model_is_found_and_its_interval_holds_the_truth(design):
    rng, groups = np.random.default_rng(0), GROUPS[design]
    signal, sds = noise(rng, groups), {"a": 2, "b": 0.3}
    responses = signal + 0.5 * noise(rng, groups)
    table = studies(
        [run_of(name, responses, signal + sd * noise(rng, groups), group=groups) for name, sd in sds.items()]
    )
    truth = (1.25 * 1.09) ** -0.5 - (1.25 * 5) ** -0.5
    assert ((table.q < 0.05) & (table.difference > 0)).mean() > 0.9
    assert ((table.low < truth) & (truth < table.high)).mean() > 0.9


@pytest.mark.parametrize("design", GROUPS)
def test_voxels_that_are_not_predicted(design):
    rng, groups = np.random.default_rng(0), GROUPS[design]
    responses, unrelated = noise(rng, groups), noise(rng, groups)
    assert holds(significance(run_of("a", responses, unrelated, group=groups), 500).p)
    assert (significance(run_of("a", responses, responses + unrelated / 3, group=groups), 500).p < 0.05).mean() > 0.9


def seeded_fits(rng, signal, responses, model, seeds, sd=1.0):
    """Each seed's fit is truly a little better or worse than its model, in all voxels of a study at once."""
    images = np.arange(len(signal))
    luck = rng.lognormal(0, 0.15, (len(seeds), STUDIES)).repeat(WIDTH, axis=1)
    return [run_of(model, responses, signal + sd * its * noise(rng, images), seed) for seed, its in zip(seeds, luck)]


def test_seeds_add_error():
    rng, images = np.random.default_rng(0), np.arange(400)
    signal = noise(rng, images)
    first, second, worse = (
        seeded_fits(rng, signal, signal, *kind) for kind in [("a", range(5)), ("b", range(5)), ("c", range(5), 2)]
    )
    assert (studies([first[0], second[0]]).p < 0.05).mean() > 0.3  # the fits do differ
    assert holds(studies({"one seed": first[0], "another": first[1]}).p)
    assert holds(studies([first[:2], second[:2]]).p)
    assert holds(studies([first, second]).p)
    assert (studies([first, worse]).q < 0.05).mean() > 0.9


def subjects(n_subjects, suits, shared_luck, worse=1.0):
    """Two models on common images, with two seeds each. Each may suit some subjects, or some images in all of them."""
    rng, images, runs = np.random.default_rng(0), np.arange(60), []
    signal, errors = noise(rng, images), {"a": noise(rng, images), "b": worse * noise(rng, images)}
    for subject in range(n_subjects):
        responses = signal + 0.3 * noise(rng, images)
        for model, common in errors.items():
            sd = rng.lognormal(0, suits, STUDIES).repeat(WIDTH)
            error = sd * (common if shared_luck else noise(rng, images) * (worse if model == "b" else 1))
            runs += [
                run_of(model, responses, signal + error + 0.02 * noise(rng, images), seed, subject) for seed in (0, 1)
            ]
    return runs


def test_subjects_and_their_common_images_are_the_samples():
    assert holds(studies(subjects(4, suits=0.3, shared_luck=False)).p)
    assert holds(studies(subjects(4, suits=0, shared_luck=True)).p)
    assert (studies(subjects(4, suits=0.1, shared_luck=True, worse=3)).q < 0.05).mean() > 0.9


def test_a_table_stars_no_null_and_bolds_its_ties():
    table = results_table(subjects(4, suits=0.3, shared_luck=False), ["pcc"], reference="a")
    assert table.iloc[1, 2:].str.endswith("*").mean() < 0.05
    assert len(table.attrs["bold"]) > 0.95 * 2 * STUDIES


def cross_validated(model, responses, features, alphas):
    """Ridge fits to five folds, pooled. `features` has a space for each of as many runs of voxels."""
    fold, predictions = np.arange(len(responses)) % 5, np.zeros_like(responses)
    for space, columns in zip(features, np.split(np.arange(responses.shape[1]), len(features))):
        for held in (fold == number for number in range(5)):
            ridge = ne.Ridge(alphas, "cpu").fit(space[~held], responses[np.ix_(~held, columns)])
            predictions[np.ix_(held, columns)] = ridge.predict(space[held])
    return run_of(model, responses, predictions, fold=fold)


def test_folds_with_real_fits():
    rng, images = np.random.default_rng(0), np.arange(60)
    responses, (first, second) = noise(rng, images), rng.normal(size=(2, 10, 60, 40))
    light = cross_validated("a", responses, first, [1])
    assert holds(significance(light, 500).p)
    for alphas in ([1], [1e5], None):  # a heavy penalty leaves little but the folds' means
        assert holds(studies([light, cross_validated("b", responses, second, alphas)]).p)

    planted = responses + np.hstack(first @ rng.normal(0, 1, (10, 40, STUDIES * WIDTH // 10)))
    knows, blind = cross_validated("a", planted, first, None), cross_validated("b", planted, second, None)
    assert (significance(knows, 500).q < 0.05).mean() > 0.9
    assert (studies([blind, knows]).low > 0).mean() > 0.9


def test_contrasts_of_images():
    rng, pictures = np.random.default_rng(0), np.zeros((30, 4, 4, 3), np.uint8)
    run = run_of("a", *[noise(rng, np.arange(30))] * 2)

    def contrast(effect):
        sets = iter([noise(rng, np.arange(30)) + effect, 2 * noise(rng, np.arange(12))])
        return ne.contrast_images(SimpleNamespace(run=run, predict=lambda *_: next(sets)), pictures, pictures[:12])

    assert all(holds(table.p) for table in contrast(0))
    assert all((table.q < 0.05).mean() > 0.9 for table in contrast(3))


def two_runs(seed=0, rois=("V1", "V1", "V2", "V2")):
    rng = np.random.default_rng(seed)
    responses, first, second = rng.normal(size=(40, 4)) + rng.normal(size=(3, 40, 4)) * [[[1]], [[0.3]], [[3]]]
    return run_of("a", responses, first, rois=rois), run_of("b", responses, second, rois=rois)


def part(run, rows=slice(None), columns=slice(None)):
    arrays = {name: getattr(run, name)[rows][:, columns] for name in ("responses", "predictions")}
    return replace(run, voxels=run.voxels.iloc[columns], stimuli=run.stimuli.iloc[rows], **arrays)


@settings(max_examples=8)
@given(st.integers(0, 99), st.permutations(range(40)), st.permutations(range(4)), st.integers(1, 3))
def test_order_and_splitting_into_runs_change_nothing(seed, rows, columns, cut):
    first, second = two_runs(seed)
    pieces = [part(second, rows, columns[:cut]), part(second, columns=columns[cut:])]
    pd.testing.assert_frame_equal(ne.compare([first, pieces]), whole := ne.compare([first, second]))
    np.testing.assert_allclose(ne.compare([second, first])[["high", "p"]], np.c_[-whole.low, whole.p], atol=1e-9)


def test_a_model_ties_with_itself_and_a_flat_prediction_scores_zero():
    run, _ = two_runs()
    assert (ne.compare({"a": run, "scaled": replace(run, predictions=3 * run.predictions + 1)}).p == 1).all()
    flat = ne.compare({"a": run, "flat": replace(run, predictions=run.predictions * [1, 1, 1, 0])})
    assert flat.difference.iloc[-1] == pytest.approx(-run.scores.pcc[3] / 4)


def test_what_is_left_out_or_unknown_is_said():
    first, second = two_runs()
    with pytest.warns(ne.NeuralEncodingWarning, match="without the 10 test images"):
        table = ne.compare([first, part(second, rows=slice(30))])
    pd.testing.assert_frame_equal(table, ne.compare([part(run, rows=slice(30)) for run in (first, second)]))
    with pytest.warns(ne.NeuralEncodingWarning, match="without the 2 voxels"):
        assert list(ne.compare([first, part(second, columns=slice(2))]).roi) == ["V1"]
    with pytest.warns(ne.NeuralEncodingWarning, match="about these fits"):
        assert ne.compare([first, replace(second, history=pd.DataFrame())]).single_seed.all()
    assert ne.compare([part(run, rows=slice(3)) for run in (first, second)]).p.isna().all()


def test_a_voxel_counts_once_and_an_roi_may_be_called_all():
    first, second = (part(run, columns=[0, 1, 1, 1, 2, 3]) for run in two_runs())
    for run in (first, second):
        run.voxels = run.voxels.assign(roi=["all"] * 3 + ["V2"] * 3).reset_index(drop=True)
    ours, theirs = ([r[:2].mean(), r[1:].mean(), r.mean()] for r in (run.scores.pcc for run in two_runs()))
    tables = ne.roi_summary(first.scores), summarise(tidy_scores(first)), ne.compare([first, second])
    assert all(list(table.roi) == ["all", "V2", "all ROIs"] for table in tables)
    np.testing.assert_allclose([tables[0].pcc, tables[1]["mean"]], [ours, ours])
    np.testing.assert_allclose(tables[2].difference, np.subtract(theirs, ours))


def test_the_command(cli, tmp_path):
    first, second = two_runs()
    runs = {"one": first, "two": second, "elsewhere": two_runs(1)[1], "left": part(first, columns=slice(2))}
    runs |= {
        "right": part(second, columns=slice(2, 4)),
        "again": replace(first, config=first.config | {"settings": {"seed": 1}}),
    }
    for name, run in runs.items():
        with claim(tmp_path / name, run.config) as folder:
            folder.finish(run, {}, {})
    one, two, out = tmp_path / "one", tmp_path / "two", tmp_path / "table.csv"
    assert "mean r over a" in cli("compare", one, two, "--out", out)
    columns = ["roi", "model", "difference", "low", "high", "p", "q"]
    pd.testing.assert_frame_equal(ne.compare({"a": one, "b": second})[columns], pd.read_csv(out)[columns])
    assert all("mean r over b" in cli("compare", one, two, "--reference", name) for name in ("b", "two", two))
    assert "mean r over one" in cli("compare", one, tmp_path / "again")
    cli("compare", one, two, "--out", out, fails="already exists")
    cli("compare", one, two, "--reference", "c", fails="choose from a, b")
    cli("compare", one, fails="nothing to compare")
    cli("compare", one, tmp_path / "elsewhere", fails="different recordings")
    cli("compare", tmp_path / "left", tmp_path / "right", fails="no voxel in common")


def test_a_voxel_in_two_rois_counts_once_in_a_report():
    runs = two_runs()
    doubled = [part(run, columns=[0, 1, 1, 2, 3]) for run in runs]
    for run in doubled:
        run.voxels = run.voxels.assign(roi=["V1"] * 2 + ["V2"] * 3).reset_index(drop=True)
    once, twice = (Results(gather(its)) for its in (runs, doubled))
    pd.testing.assert_frame_equal(once.predicted_voxels, twice.predicted_voxels)
    for table in (Results.ranked, lambda results: results.leaders, lambda results: results.summary("r2")):
        ours, theirs = (table(its).query("roi == 'all'").drop(columns="q", errors="ignore") for its in (once, twice))
        pd.testing.assert_frame_equal(ours.reset_index(drop=True), theirs.reset_index(drop=True))


def test_errors_are_compared_alike_in_any_units():
    rng, images = np.random.default_rng(0), ne.simulate(100, 1, image_size=32).images
    features = rng.normal(size=(100, 3))
    responses = features @ rng.normal(size=(3, 4)) + rng.normal(size=(100, 4))
    p = []
    for unit in (1, 1e-13):
        data = ne.Dataset.from_arrays(images, responses * unit)
        models = {str(n): ne.fit(data, "ridge", features=features[:, :n]) for n in (1, 3)}
        p.append(ne.compare(models, metric="mse").p.iloc[-1])
    assert p[1] == pytest.approx(p[0], rel=0.01)
