"""Networks that hand their skip connection over as state, each in another way. All compute what `Stateless` does."""

from functools import partial
from types import MethodType, SimpleNamespace

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)
        self.put = None

    def forward(self, image):
        skip = self.first(image)
        if self.put:
            self.put(skip)
        return self.second(skip.relu())

    def keep(self, skip):
        self.skip = skip


class Stateless(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.site, self.head = Encoder(), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 2, 1)

    def forward(self, image):
        return self.head(self.site(self.encoder(image)) + self.encoder.first(image))


class Stateful(Stateless):
    def __init__(self, way):
        super().__init__()
        self.encoder.put, self.get = WAYS[way](self)

    def forward(self, image):
        return self.head(self.site(self.encoder(image)) + self.get())


def attribute(network):
    return network.encoder.keep, lambda: network.encoder.skip


def stack(network):
    network.skips = []
    return network.skips.append, network.skips.pop


def dictionary(_network):
    store = {}
    return partial(store.__setitem__, "skip"), partial(store.get, "skip")


def helper(_network):
    store = SimpleNamespace(inner=SimpleNamespace())
    return lambda skip: setattr(store.inner, "skip", skip), lambda: store.inner.skip


def buffer(network):
    network.register_buffer("skip", torch.zeros(1, 3, 8, 8))
    return lambda skip: network.skip.copy_(skip), lambda: network.skip


def closure(_network):
    kept = None

    def put(skip):
        nonlocal kept
        kept = skip

    return put, lambda: kept


def hook(network):
    network.encoder.first.register_forward_hook(lambda _, __, skip: setattr(network, "skip", skip))
    return None, lambda: network.skip


class Tap:
    def __init__(self, store):
        self.store = store

    def __call__(self, _module, _inputs, skip):
        self.store["skip"] = skip


def hook_object(network):
    network.store = {}
    network.encoder.first.register_forward_hook(Tap(network.store))
    return None, lambda: network.store["skip"]


def patched_method(network):
    forward = network.encoder.forward
    network.encoder.forward = MethodType(lambda _self, image: forward(image), network.encoder)
    return attribute(network)


WAYS = {
    each.__name__: each
    for each in (attribute, stack, dictionary, helper, buffer, closure, hook, hook_object, patched_method)
}
