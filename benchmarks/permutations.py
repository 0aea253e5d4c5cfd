"""10,000 permutations of 1,000 images x 20,000 voxels, beside a plain NumPy loop.

The loop standardises once, in float32, and then takes one shuffled product per permutation. Every turn costs the
same, so it is timed on `--loop-permutations` of them and scaled up. Both sides use one thread.
"""

import numpy as np
import typer
from measuring import isolated, seconds, show
from scipy import stats

from neural_encoding.analysis.statistics import permutation_test
from neural_encoding.metrics import Floats


def plain_loop(responses: Floats, predictions: Floats, n_permutations: int) -> Floats:
    rng = np.random.default_rng(0)
    real, as_high = np.einsum("iv,iv->v", responses, predictions), np.zeros(responses.shape[1])
    for _ in range(n_permutations):
        as_high += np.einsum("iv,iv->v", responses, predictions[rng.permutation(len(responses))]) >= real
    return (1 + as_high) / (1 + n_permutations)


def measure(is_ours: bool, n_images: int, n_voxels: int, n_permutations: int) -> tuple[float, float]:
    """The seconds that a test of noise takes, and the share of its voxels that pass at 0.05."""
    noise = np.random.default_rng(0).standard_normal((2, n_images, n_voxels), np.float32)
    responses, predictions = noise if is_ours else stats.zscore(noise, axis=1)
    test, found = permutation_test if is_ours else plain_loop, []
    time = seconds(lambda: found.append(test(responses, predictions, n_permutations)))
    return time, float((found[0] <= 0.05).mean())


def main(images: int = 1000, voxels: int = 20_000, permutations: int = 10_000, loop_permutations: int = 199) -> None:
    rows: list[dict[str, float | str]] = []
    loop_time = 0.0
    for name, count in {"plain NumPy loop": loop_permutations, "permutation_test": permutations}.items():
        (time, passing), memory = isolated(measure, bool(rows), images, voxels, count)
        time *= permutations / count
        loop_time = loop_time or time
        rows.append(
            {"method": name, "seconds": time, "speed-up": loop_time / time, "peak GB": memory, "p <= 0.05": passing}
        )
    show(f"{permutations} permutations of {images} images x {voxels} voxels of noise", rows)


if __name__ == "__main__":
    typer.run(main)
