"""Checkpoints laid out like the public captioner's, and its decoder in plain equations, as an oracle."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torchvision
from torch import nn

WORDS = ["<pad>", "a", "red", "blue", "circle", "square", "and", "<unk>", "<start>", "<end>"]


class Encoder(nn.Module):
    __module__ = "models"

    def __init__(self, resnet):
        super().__init__()
        self.resnet, self.adaptive_pool = nn.Sequential(*list(resnet.children())[:-2]), nn.AdaptiveAvgPool2d(14)

    def forward(self, pixels):
        """`(n_images, size, size, 3)` pixels from 0 to 1 to `(n_images, 196, n_channels)`."""
        standard = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        return self.adaptive_pool(self.resnet(standard.permute(0, 3, 1, 2))).flatten(2).mT


class Attention(nn.Module):
    __module__ = "models"

    def __init__(self, n_channels, width):
        super().__init__()
        self.encoder_att, self.decoder_att = nn.Linear(n_channels, width), nn.Linear(width, width)
        self.full_att = nn.Linear(width, 1)

    def forward(self, maps, h):
        return self.full_att((self.encoder_att(maps) + self.decoder_att(h)).relu())[:, 0].softmax(dim=0)


class DecoderWithAttention(nn.Module):
    __module__ = "models"

    def __init__(self, n_channels, width, n_words):
        super().__init__()
        self.attention, self.embedding = Attention(n_channels, width), nn.Embedding(n_words, width)
        self.decode_step, self.f_beta = nn.LSTMCell(width + n_channels, width), nn.Linear(width, n_channels)
        self.init_h, self.init_c = nn.Linear(n_channels, width), nn.Linear(n_channels, width)
        self.fc = nn.Linear(width, n_words)

    def forward(self, maps, caption):
        """The states, attention and word scores along one caption, which ends in `<end>`, of `(196, n_channels)`."""
        h, c, steps = self.init_h(maps.mean(dim=0)), self.init_c(maps.mean(dim=0)), []
        for word in [self.embedding.num_embeddings - 2, *caption[:-1]]:
            alpha = self.attention(maps, h)
            context = self.f_beta(h).sigmoid() * (alpha @ maps)
            h, c = self.decode_step(torch.cat([self.embedding.weight[word], context]), (h, c))
            steps.append((h, alpha, self.fc(h)))
        return [torch.stack(parts) for parts in zip(*steps)]


def save_checkpoint(folder, encoder, decoder, words=WORDS, legacy=True):
    """Pickle whole models and an optimiser as the tutorial does, with the word map beside them. Returns the path."""
    optimizer = torch.optim.Adam(decoder.parameters())
    optimizer.state[decoder.fc.bias] = {"step": 3, "exp_avg": torch.zeros(len(words))}
    checkpoint = {"epoch": 3, "epochs_since_improvement": 0, "bleu-4": 0.2, "encoder": encoder, "decoder": decoder}
    checkpoint |= {"encoder_optimizer": None, "decoder_optimizer": optimizer}
    classes = {kind.__name__: kind for kind in (Encoder, Attention, DecoderWithAttention)}
    path = folder / "BEST_checkpoint_shapes.pth.tar"
    folder.mkdir(parents=True, exist_ok=True)
    with patch.dict(sys.modules, models=SimpleNamespace(__file__=__file__, **classes)):
        torch.save(checkpoint, path, _use_new_zipfile_serialization=not legacy)
    (folder / "WORDMAP_shapes.json").write_text(json.dumps({word: words.index(word) for word in sorted(words)}))
    return path


def write_public_checkpoint(folder, resnet="resnet18", width=16, words=WORDS, legacy=True):
    """A checkpoint with seeded random weights. Returns its path, and the encoder and decoder that it holds."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        net = torchvision.models.get_model(resnet)
        encoder, decoder = Encoder(net), DecoderWithAttention(net.fc.in_features, width, len(words))
        with torch.no_grad():
            encoder(torch.rand(2, 64, 64, 3))  # moves the batch norms' statistics off their start
    encoder.eval().requires_grad_(False), decoder.eval().requires_grad_(False)
    return save_checkpoint(folder, encoder, decoder, words, legacy), encoder, decoder
