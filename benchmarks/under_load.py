"""Fits beside busy processes, with threads that sleep under load, and with OpenMP's own spinning.

With as many busy processes as cores, a fit has half of each core, so it should take twice as long. Start it on an idle
machine, without OMP_NUM_THREADS.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import typer
from measuring import isolated, seconds, show

import neural_encoding as ne
from neural_encoding.cores import cpu_limit


def timed(spinning: bool, loads: list[int], repeats: int) -> dict[str, list[float]]:
    """The seconds of each fit beside each number of busy processes."""
    if spinning:
        os.environ["GOMP_SPINCOUNT"] = "300000"  # the default, and once it is set we leave it alone
    data, (x, y) = ne.simulate(200, 10, image_size=32), np.random.default_rng(0).normal(size=(2, 600, 300))
    fits: dict[str, Callable[[], object]] = {
        "Ridge": partial(ne.Ridge().fit, x, y),
        "rf-ridge": partial(ne.fit, data, "rf-ridge", backbone="test_resnet", pretrained=False, image_size=32),
        "gnet-fpf": partial(ne.fit, data, "gnet-fpf", image_size=32, epochs=1),
    }
    for fit in fits.values():
        fit()
    times: dict[str, list[float]] = {name: [] for name in fits}
    for load in loads:
        with ExitStack() as stack:
            for _ in range(load):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            for name, fit in fits.items():
                times[name].append(seconds(fit, 1 if spinning and load else repeats))  # which may take minutes
                print(f"{name}, {load} busy: {times[name][-1]:.2f} s", file=sys.stderr)
    return times


def main(repeats: int = 3) -> None:
    loads, rows = sorted({0, cpu_limit() // 2, cpu_limit()}), []
    with TemporaryDirectory() as os.environ["NEURAL_ENCODING_CACHE"]:
        os.environ["NEURAL_ENCODING_QUIET"] = "1"
        for threads in ("ours", "spinning"):
            for name, times in isolated(timed, threads == "spinning", loads, repeats)[0].items():
                rows.append({"fit": name, "threads": threads} | {f"{n} busy": time for n, time in zip(loads, times)})
    show(f"Seconds beside busy processes, on {cpu_limit()} cores", sorted(rows, key=lambda row: row["fit"]))


if __name__ == "__main__":
    typer.run(main)
