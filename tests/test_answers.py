"""The six analyses: against rsatoolbox, in time, on damaged data, and from the command line."""

import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import neural_encoding as ne
from neural_encoding.analysis import patterns
from neural_encoding.models.run import Run


def made_up(n_images=40, n_voxels=12):
    signal, noise = np.random.default_rng(0).standard_normal((2, n_images, n_voxels), np.float32)
    voxels = pd.DataFrame({"voxel": range(n_voxels), "roi": "V1", "noise_ceiling": 0.5})
    config = {"model": "made up", "settings": {"seed": 0}, "data": {"simulated": True}}
    return Run(config, voxels, pd.DataFrame({"image": range(n_images)}), 5 + signal + noise, signal)


def spaces_of(data):
    rng = np.random.default_rng(0)
    driven = np.atleast_3d(data.responses).sum(axis=2)
    return {"related": driven + 0.3 * rng.normal(size=driven.shape), "unrelated": rng.normal(size=(len(driven), 3))}


@pytest.mark.parametrize("distance", ["euclidean", "correlation"])
@pytest.mark.parametrize(("method", "theirs"), [("pearson", "corr"), ("spearman", "spearman")])
def test_rsa_is_rsatoolboxs(distance, method, theirs):
    import rsatoolbox

    run = made_up()
    sides = [values.astype(float) for values in (run.responses, run.predictions)]
    scaled = [(values - values.mean(axis=0)) / sides[0].std(axis=0) for values in sides]
    rdms = [rsatoolbox.rdm.calc_rdm(rsatoolbox.data.Dataset(values), distance) for values in scaled]
    found = ne.rsa(run, distance=distance, method=method).similarity.item()
    assert found == pytest.approx(rsatoolbox.rdm.compare(*rdms, theirs).item())


@pytest.mark.parametrize("analysis", ["roi_scores", "identification", "rsa"])
def test_dead_voxels_and_a_second_roi_change_no_answer(analysis):
    run, columns = made_up(), [*range(12), 0, 1, 2, 3, 4]
    voxels = run.voxels.iloc[columns].assign(voxel=[*range(14), 2, 3, 4], roi=["V1"] * 13 + ["dead"] + ["V2"] * 3)
    damaged = replace(run, voxels=voxels, responses=run.responses[:, columns], predictions=run.predictions[:, columns])
    damaged.responses[:, 12], damaged.responses[:, 13], damaged.predictions[:, 13] = 3, np.nan, np.nan
    clean, table = getattr(ne, analysis)(run), getattr(ne, analysis)(damaged)
    for roi in ("V1", "all"):
        np.testing.assert_allclose(table[table.roi == roi][["low", "high"]], clean[["low", "high"]], atol=1e-9)
    assert table[table.roi == "dead"].low.isna().all()
    assert "simulated" in table.plot().get_suptitle()
    assert ne.voxel_profile(damaged, 13).measured.isna().all()


def test_images_are_set_only_against_those_of_their_fold():
    run = made_up()
    run = replace(run, config=run.config | {"folds": 4}, stimuli=run.stimuli.assign(fold=np.arange(40) % 4))
    assert list(ne.identification(run).set_size) == [2, 5, 10]
    assert ne.identification(run, [11]).accuracy.isna().all()
    shifted = replace(run, predictions=run.predictions + np.outer(run.stimuli.fold, range(12)))
    assert ne.rsa(shifted).similarity.item() == pytest.approx(ne.rsa(run).similarity.item())


def test_too_many_images_are_thinned_with_a_warning(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_IMAGES", 30)
    with pytest.warns(ne.NeuralEncodingWarning, match="30 of the 40"):
        assert ne.identification(made_up()).set_size.max() == 30


def test_memory_does_not_grow_with_the_voxels():
    peaks = []
    for run in (made_up(200, 21_000), made_up(200, 63_000)):
        tracemalloc.start()
        ne.identification(run, [2])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_every_analysis_finds_the_planted_time():
    data = ne.simulate(200, 6, rois={"V1": "position"}, times=[0, 0.08], image_size=16, n_test=60)
    spaces = spaces_of(data)
    model = ne.fit(data, "banded-ridge", features=spaces)
    asked = {
        "score": lambda **when: ne.roi_scores(model, "pcc", **when),
        "accuracy": lambda **when: ne.identification(model, [2], **when),
        "similarity": lambda **when: ne.rsa(model, data, **when),
        "pcc": lambda **when: ne.best_layers(data, spaces, **when).query("best"),
        "r2": lambda **when: ne.partition_variance(data, spaces, **when).query("part == 'unique to related'"),
    }
    for column, ask in asked.items():
        table = ask()
        assert list(table.time) == [0, 0.08]
        assert table[column].iloc[0] < table.low.iloc[1]
        assert ask(time=0.07)[column].item() == pytest.approx(table[column].iloc[1])
        assert table.plot().axes[0].get_xlabel() == "time (ms)"
    profile = ne.voxel_profile(model, 3)
    assert set(profile.time) == {0.08}
    assert profile.details["shares"]["related"] == model.shares().query("voxel == 3").related.iloc[1]

    blind = ne.fit(data, "ridge", features=spaces["unrelated"])
    for table in (ne.compare({"a": blind, "b": model}), ne.time_course(model, n_draws=40), ne.latencies(model)):
        assert "simulated" in table.plot().get_suptitle()


def test_the_commands_save_a_table_and_a_figure(cli, tmp_path):
    data, file, run = ne.simulate(100, 4, image_size=16, n_test=30), tmp_path / "data.h5", tmp_path / "run"
    data.save(file)
    for name, values in spaces_of(data).items():
        np.save(tmp_path / f"{name}.npy", values)
    features = [f"--features={name}={tmp_path / name}.npy" for name in ("related", "unrelated")]
    cli("fit", file, "--model", "banded-ridge", *features, "--out", run)
    commands = {
        "best-layers": [file, *features],
        "roi-scores": [run],
        "voxel-profile": [run, "--data", file, "--voxel", 2],
        "identification": [run, "--sizes", "2,10"],
        "rsa": [run, "--data", file, "--method", "spearman"],
        "partition-variance": [file, *features, "--by-voxel"],
    }
    for name, arguments in commands.items():
        out = tmp_path / f"{name}.csv"
        assert "(simulated data)" in cli(name, *arguments, "--out", out)
        assert pd.read_csv(out).simulated.all()
        assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        cli(name, *arguments, "--out", out, fails="already exists")
    pd.testing.assert_frame_equal(ne.roi_scores(run), pd.read_csv(tmp_path / "roi-scores.csv"))
    cli("identification", run, "--sizes", "31", fails="from 2 to 30")
    cli("voxel-profile", run, "--voxel", 99, fails="no voxel 99")

    calls = "[ask(sys.argv[1]) for ask in (ne.roi_scores, ne.identification, ne.rsa)]"
    calls += "; ne.voxel_profile(ne.read_run(sys.argv[1])).plot()"
    program = f"import sys, neural_encoding as ne; {calls}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, run], check=True)


def test_pandas_own_plots_still_work():
    table = ne.roi_scores(made_up())
    assert len(table.plot.bar(x="metric", y="score").patches) == 3
    assert len(table.plot(y="score").lines) == len(table[["score"]].plot().lines) == 1
