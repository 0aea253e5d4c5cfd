"""The search over 875 Gaussian fields beside a plain loop, on simulated maps of AlexNet's and the Gabor bank's shapes.

The loop pools each field from the maps, forms its Gram matrix once, and solves for all voxels at each penalty. Every
field costs it the same, so it is timed on one field in `stride`, and scaled up.
"""

from collections.abc import Sequence

import torch
import typer
from measuring import seconds, show
from torch import Tensor

from neural_encoding.nets.gabor import GaborBank
from neural_encoding.nets.gaussian_pooling import candidate_fields, draw_fields, pool_each
from neural_encoding.solvers.field_search import search_fields


def plain_search(
    maps: list[Tensor], fields: Tensor, learning: Tensor, validation: Tensor, penalties: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Each voxel's best field, and its predictions of the validation images. Maps are `(n, channels, side, side)`."""
    n, least = len(learning), torch.full_like(learning[0], torch.inf)
    best, kept = torch.zeros(len(least), dtype=torch.long), torch.zeros_like(validation)
    for index, field in enumerate(fields):
        x = torch.cat([m.flatten(2) @ draw_fields(field[None], m.shape[2]).flatten().to(m) for m in maps], dim=1)
        x = (x - x[:n].mean(dim=0)) / (x[:n].std(dim=0, correction=0) + 1e-6)
        x = torch.cat([x, torch.ones(len(x), 1)], dim=1)
        gram, right = x[:n].T @ x[:n], x[:n].T @ learning
        for penalty in penalties:
            predictions = x[n:] @ torch.linalg.solve(gram + penalty * torch.eye(len(gram)), right)
            error = (predictions - validation).square().sum(dim=0)
            better = error < least
            least[better], best[better], kept[:, better] = error[better], index, predictions[:, better]
    return best, kept


def compare(
    name: str, shapes: list[tuple[int, int]], penalties: list[float], n_images: int, n_voxels: int, stride: int
) -> dict[str, object]:
    maps, fields = [torch.rand(n_images, side, side, channels) for side, channels in shapes], candidate_fields()
    learning, validation = torch.randn(n_images, n_voxels).tensor_split([n_images * 9 // 10])

    def search() -> None:
        pooled = pool_each(lambda: zip(*(layer.split(16) for layer in maps)), n_images, fields)
        search_fields(pooled, learning, validation, penalties)

    ours = seconds(search)
    for index, layer in enumerate(maps):
        maps[index] = layer.permute(0, 3, 1, 2).contiguous()
    some = fields[::stride]
    plain = seconds(lambda: plain_search(maps, some, learning, validation, penalties)) * len(fields) / len(some)
    return {"maps": name, "search, s": ours, "plain loop, s": plain, "ratio": plain / ours}


def main(n_images: int = 1000, n_voxels: int = 355, stride: int = 35) -> None:
    torch.manual_seed(0)
    cases = [
        ("Gabor", [(side + 1, 6) for side in GaborBank().sides], torch.logspace(0, 5, 9).tolist()),
        ("AlexNet", [(27, 64), (27, 192), (13, 384), (13, 256), (13, 256)], torch.logspace(3, 7, 9).tolist()),
    ]
    rows = [compare(*case, n_images, n_voxels, stride) for case in cases]
    show(f"875 fields x 9 penalties, {n_images} images, {n_voxels} voxels, {torch.get_num_threads()} threads", rows)


if __name__ == "__main__":
    typer.run(main)
