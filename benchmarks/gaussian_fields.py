"""The exhaustive search over 875 Gaussian fields beside a plain loop, on Gabor and random AlexNet maps.

The loop pools each field from the maps, forms its Gram matrix once, and solves for all voxels at each penalty. Every
field costs it the same, so it is timed on one field in `stride`, and scaled up. The Gabor maps take 5 MB an image.
"""

from collections.abc import Callable, Sequence

import torch
import typer
from measuring import seconds, show
from torch import Tensor

from neural_encoding.data.simulation import simulate
from neural_encoding.nets.backbone import Backbone
from neural_encoding.nets.extraction import Extractor, Tap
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
            predictions = x[n:] @ torch.linalg.solve(gram + penalty * torch.eye(len(gram), dtype=x.dtype), right)
            error = (predictions - validation).square().sum(dim=0)
            better = error < least
            least[better], best[better], kept[:, better] = error[better], index, predictions[:, better]
    return best, kept


def compare(name: str, maps: list[Tensor], penalties: list[float], responses: Tensor, stride: int) -> dict[str, object]:
    fields, n_images = candidate_fields(), len(responses)
    learning, validation = responses.tensor_split([n_images * 9 // 10])

    def search() -> None:
        pooled = pool_each(lambda: zip(*(layer.split(16) for layer in maps)), n_images, fields)
        search_fields(pooled, learning, validation, penalties)

    ours = seconds(search)
    for index, layer in enumerate(maps):
        maps[index] = layer.permute(0, 3, 1, 2).contiguous()
    some = fields[::stride]
    plain = seconds(lambda: plain_search(maps, some, learning, validation, penalties)) * len(fields) / len(some)
    return {"maps": name, "search, s": ours, "plain loop, s": plain, "ratio": plain / ours}


@torch.no_grad()
def main(n_images: int = 1000, n_voxels: int = 355, stride: int = 35) -> None:
    torch.manual_seed(0)
    data, alexnet = simulate(n_images, n_voxels, rois={"V4": "shape"}), Backbone("alexnet", False, 227)
    extract, rows = Extractor(alexnet, [Tap(stage) for stage in alexnet.stages], torch.float32), []
    cores: dict[str, Callable[[Tensor], list[Tensor]]] = {"AlexNet": extract, "Gabor": GaborBank()}
    for (name, core), powers in zip(cores.items(), [(3, 7), (0, 5)]):
        maps: list[Tensor] = []
        for start in range(0, n_images, 16):
            batch = core(torch.from_numpy(data.images[start : start + 16].resized(227)) / 255)
            maps = maps or [torch.empty(n_images, *layer.shape[1:]) for layer in batch]
            for whole, layer in zip(maps, batch):
                whole[start : start + 16] = layer
        rows.append(compare(name, maps, torch.logspace(*powers, 9).tolist(), torch.tensor(data.responses), stride))
    show(f"875 fields x 9 penalties, {n_images} images, {n_voxels} voxels, {torch.get_num_threads()} threads", rows)


if __name__ == "__main__":
    typer.run(main)
