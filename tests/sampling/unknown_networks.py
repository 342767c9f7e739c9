"""Architectures that are not known by name, written as people write them."""

import torch
from torch import nn
from torch.nn.functional import interpolate, max_pool2d, relu


def double(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.ELU(), nn.Conv2d(outputs, outputs, 3, padding=1), nn.ELU()
    )


def beside(fine, coarse):
    return torch.cat([fine, interpolate(coarse, fine.shape[2:])], 1)


def dilated_stack(classes=3):
    layers = [(nn.Conv2d(6 if n else 1, 6, 3, padding=d, dilation=d), nn.ReLU(True)) for n, d in enumerate([1, 2] * 4)]
    return nn.Sequential(*(each for pair in layers for each in pair), nn.Conv2d(6, classes, 1))


class TwoHalves(nn.Module):
    """An encoder that returns a list, a gate on each skip, and a head on every level."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.levels = nn.ModuleList(double(4 if n else 1, 4) for n in range(4))

        def forward(self, x):
            return [x := level(max_pool2d(x, 2) if n else x) for n, level in enumerate(self.levels)]

    def __init__(self):
        super().__init__()
        self.encoder = self.Encoder()
        self.gates = nn.ModuleList(nn.Conv2d(4, 1, 1) for _ in range(3))
        self.ups = nn.ModuleList(double(8, 4) for _ in range(3))
        self.heads = nn.ModuleList(nn.Conv2d(4, 3, 1) for _ in range(3))

    def forward(self, x):
        *skips, x = self.encoder(x)
        outputs = []
        for gate, up, head, skip in zip(self.gates, self.ups, self.heads, reversed(skips), strict=True):
            x = up(beside(skip * gate(skip).sigmoid(), x))
            outputs.insert(0, head(x))
        return outputs


class Level(nn.Module):
    """A U-Net as a level that holds the next, with one activation for all layers."""

    def __init__(self, depth, inputs=1, outputs=3):
        super().__init__()
        self.down, self.up = nn.Conv2d(inputs, 4, 3, padding=1), nn.Conv2d(8, outputs, 3, padding=1)
        self.inner = Level(depth - 1, 4, 4) if depth > 1 else nn.Conv2d(4, 4, 3, padding=1)
        self.act = nn.ReLU()

    def forward(self, x):
        x = self.act(self.down(x))
        return self.up(beside(x, self.act(self.inner(max_pool2d(x, 2)))))


class NestedUs(nn.Module):
    """Every stage is a small U-Net of its own, as in U²-Net."""

    class Stage(nn.Module):
        def __init__(self, inputs):
            super().__init__()
            self.a, self.b, self.c = (nn.Conv2d(each, 4, 3, padding=1) for each in (inputs, 4, 8))

        def forward(self, x):
            x = relu(self.a(x))
            return x + relu(self.c(beside(x, relu(self.b(max_pool2d(x, 2))))))

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.Stage(4 if n else 1) for n in range(4))
        self.up = nn.ModuleList(self.Stage(8) for _ in range(3))
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        *skips, x = [x := stage(max_pool2d(x, 2) if n else x) for n, stage in enumerate(self.down)]
        for stage in self.up:
            x = stage(beside(skips.pop(), x))
        return self.head(x)


class Transformer(nn.Module):
    """Patches of 4 x 4 and a class token."""

    def __init__(self):
        super().__init__()
        self.embed, self.token = nn.Conv2d(1, 8, 4, 4), nn.Parameter(torch.zeros(1, 1, 8))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(6))
        self.head = nn.Linear(8, 3)

    def forward(self, image):
        grid = self.embed(image)
        x = torch.cat([self.token, grid.flatten(2).transpose(1, 2)], 1)
        for block in self.blocks:
            x = block(x)
        return interpolate(self.head(x[:, 1:]).transpose(1, 2).unflatten(2, grid.shape[2:]), image.shape[2:])
