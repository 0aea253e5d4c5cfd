"""Atten-RF's equations, written plainly: the oracle of the tests and the baseline of the timings.

Ordinary batched float32 PyTorch. The whole backbone runs at every step, the attention keys are computed for every word
on all 196 positions, and autograd keeps whatever it likes. It shares no code with the package.
"""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional


def g(x: Tensor) -> Tensor:
    """Equation 6."""
    return torch.tanh(x) * torch.log(1 + x.abs())


class LiteralAttenRF(nn.Module):
    """The model of section 3, with layer4 tuned and batch norm in eval mode."""

    def __init__(self, backbone: str, n_voxels: int, n_words: int, width: int = 512) -> None:
        super().__init__()
        network: Any = timm.create_model(backbone, num_classes=0, global_pool="").eval().requires_grad_(False)
        self.backbone = network
        network.layer4.requires_grad_(True)
        channels: int = network.num_features
        self.key, self.query = nn.Linear(channels, width), nn.Linear(width, width)
        self.score = nn.Linear(width, 1, bias=False)
        self.first_h, self.first_c = nn.Linear(channels, width), nn.Linear(channels, width)
        self.embedding, self.gate = nn.Embedding(n_words, width), nn.Linear(width, channels)
        self.lstm = nn.LSTMCell(width + channels, width)
        self.dropout, self.output = nn.Dropout(0.5), nn.Linear(width, n_words)
        self.channel_attention = nn.Linear(channels, channels)
        self.fields = nn.Parameter(torch.rand(n_voxels, 196))
        self.weight = nn.Parameter(0.01 * torch.randn(n_voxels, channels))
        self.bias = nn.Parameter(torch.zeros(n_voxels))
        self.start = n_words - 2

    def forward(self, pixels: Tensor, captions: Sequence[Sequence[int]], responses: Tensor) -> dict[str, Tensor]:
        """Predictions and the three losses, for `(n, size, size, 3)` pixels from 0 to 1 and captions with `<end>`."""
        mean, std = pixels.new_tensor([0.485, 0.456, 0.406]), pixels.new_tensor([0.229, 0.224, 0.225])
        images = ((pixels - mean) / std).permute(0, 3, 1, 2).contiguous()
        maps = functional.adaptive_avg_pool2d(self.backbone(images), 14).flatten(2).transpose(1, 2)

        words = nn.utils.rnn.pad_sequence([torch.tensor(caption) for caption in captions], batch_first=True)
        words = words.to(pixels.device)
        previous = functional.pad(words[:, :-1], (1, 0), value=self.start)
        h, c = self.first_h(maps.mean(dim=1)), self.first_c(maps.mean(dim=1))
        attention_sum, word_losses = torch.zeros_like(maps[:, :, 0]), []
        for step in range(words.shape[1]):
            real = words[:, step] != 0
            alpha = self.score(torch.relu(self.key(maps) + self.query(h)[:, None]))[:, :, 0].softmax(dim=1)  # 1
            context = torch.sigmoid(self.gate(h)) * (alpha[:, None] @ maps)[:, 0]
            h, c = self.lstm(torch.cat([self.embedding(previous[:, step]), context], dim=1), (h, c))
            scores = self.output(self.dropout(h))  # 2
            word_losses.append(functional.cross_entropy(scores, words[:, step], reduction="none")[real])  # 8, 9
            attention_sum = attention_sum + alpha * real[:, None]
        mean_attention = attention_sum / (words != 0).sum(dim=1, keepdim=True)

        ca = torch.sigmoid(self.channel_attention(maps.mean(dim=1)))  # 3
        atten_rf = mean_attention[:, None] * self.fields  # 4
        f = g(atten_rf @ g(ca[:, None] * maps))  # 5
        predictions = (self.weight * f).sum(dim=2) + self.bias  # 7

        kernel = pixels.new_tensor([[[[0, -1, 0], [-1, 4, -1], [0, -1, 0]]]])
        laplacian = functional.conv2d(atten_rf.reshape(-1, 1, 14, 14), kernel, padding=1)  # 12
        return {
            "predictions": predictions,
            "caption_loss": torch.cat(word_losses).mean(),
            "voxel_loss": (responses - predictions).square().mean(),  # 10
            "field_loss": atten_rf.abs().mean() + laplacian.square().mean(),  # 11
        }


def literal_step(
    model: LiteralAttenRF,
    optimizer: torch.optim.Optimizer,
    pixels: Tensor,
    captions: Sequence[Sequence[int]],
    responses: Tensor,
) -> None:
    """One step of algorithm 1."""
    result = model(pixels, captions, responses)
    optimizer.zero_grad()
    (result["caption_loss"] + result["voxel_loss"] + result["field_loss"]).backward()  # 13
    nn.utils.clip_grad_value_(model.parameters(), 5)
    optimizer.step()
