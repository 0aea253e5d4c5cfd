"""What the benchmarks share: a fresh process per measurement, its peak memory, and a table."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import psutil
from rich import box
from rich.console import Console
from rich.table import Table
from threadpoolctl import threadpool_info


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median time of `work`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def watched(process_id: int | None, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of `function`, and the peak GB meanwhile of a process (or this one), without mapped files."""
    process, done, peak = psutil.Process(process_id), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        with suppress(psutil.NoSuchProcess):
            while not done.wait(0.02):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))

    threading.Thread(target=watch, daemon=True).start()
    result = function(*arguments)
    done.set()
    return result, peak / 1e9


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of `function` in a new process, and that process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(watched, None, function, *arguments).result()


def _text(value: object) -> str:
    return (f"{value:.3g}" if value < 999 else f"{value:,.0f}") if isinstance(value, float) else str(value)


def show(title: str, rows: list[dict[str, Any]]) -> None:
    """Print `rows` as a Markdown table."""
    table = Table(*rows[0], box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(_text, row.values()))
    Console(width=140).print(title, table, sep="\n", markup=False, highlight=False)
    kernels = {f"{lib['internal_api']} {lib['architecture']}" for lib in threadpool_info() if lib.get("architecture")}
    print(f"NumPy's kernel: {', '.join(sorted(kernels)) or 'unknown'}")
