"""Each kind of tensor that trainers write, with what it adds to a layer by its own definition."""

import copy
import math
import re

import numpy as np
import torch
from loras import base_picture, built, picture
from torch import nn


def _factors(layer, draw):
    rows, *rest = layer.weight.shape
    down, up = draw(3, *rest), draw(rows, 3, *[1] * (len(rest) - 1))
    saved = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(2.0)}
    return saved, up.flatten(1) @ down.flatten(1) * 2 / 3


def _tucker(layer, draw):
    rows, columns, *kernel = layer.weight.shape
    if math.prod(kernel) == 1:
        return _factors(layer, draw)
    down, mid, up = draw(3, columns, 1, 1), draw(3, 3, *kernel), draw(rows, 3, 1, 1)
    saved = {"lora_down.weight": down, "lora_mid.weight": mid, "lora_up.weight": up, "alpha": torch.tensor(6.0)}
    return saved, torch.einsum("oa,abhw,bi->oihw", up[..., 0, 0], mid, down[..., 0, 0]) * 2


def _product(name, core, shape, draw):
    """One of LyCORIS's low-rank products, with a Tucker core if it is for a kernel and `core` names one."""
    rows, columns, *kernel = shape
    if core and math.prod(kernel) > 1:
        a, t, b = draw(2, rows), draw(2, 2, *kernel) * 4, draw(2, columns)
        return {f"{name}_a": a, f"{name}_b": b, core: t}, torch.einsum("ao,abhw,bi->oihw", a, t, b)
    a, b = draw(rows, 2), draw(2, math.prod(shape[1:]))
    return {f"{name}_a": a, f"{name}_b": b}, (a @ b).view(shape)


def _loha(layer, draw, tucker=False):
    (one, first), (two, second) = (
        _product(f"hada_w{n}", tucker and f"hada_t{n}", layer.weight.shape, draw) for n in "12"
    )
    return one | two | {"alpha": torch.tensor(16.0)}, first * second * 8


def _lokr(layer, draw, whole=False, tucker=False):
    rows, columns, *kernel = layer.weight.shape
    shapes = (4, 2), (rows // 4, columns // 2, *kernel)
    if whole:  # Trainers then save an alpha that does not count.
        left, right = (draw(*shape) for shape in shapes)
        saved, scale = {"lokr_w1": left, "lokr_w2": right, "alpha": torch.tensor(1e10)}, 1
    else:
        one, left = _product("lokr_w1", None, shapes[0], draw)
        two, right = _product("lokr_w2", tucker and "lokr_t2", shapes[1], draw)
        saved, scale = one | two | {"alpha": torch.tensor(16.0)}, 8
    return saved, torch.kron(left.view(4, 2, *[1] * len(kernel)), right.contiguous()) * scale


def _dora(kind, axis):
    def make(layer, draw):
        saved, change = kind(layer, draw)
        merged = layer.weight + change.view_as(layer.weight)
        own = torch.linalg.vector_norm(merged, dim=[dim for dim in range(merged.ndim) if dim != axis], keepdim=True)
        lengths = own * (1 + draw(*own.shape))
        return saved | {"dora_scale": lengths}, merged / own * lengths - layer.weight

    return make


def _whole(weight_key, bias_key, replaces=False):
    def make(layer, draw):
        change = draw(*layer.weight.shape) * (1 if layer.weight.ndim == 1 else 0.2)
        saved = {weight_key: change + layer.weight * replaces}
        if getattr(layer, "bias", None) is None:
            return saved, change
        bias = draw(*layer.bias.shape)
        return saved | {bias_key: bias + layer.bias * replaces}, change, bias

    return make


def _fp8(layer, draw):
    saved, _ = _factors(layer, draw)
    down, up = saved["lora_down.weight"].to(torch.float8_e4m3fn), saved["lora_up.weight"].to(torch.float8_e5m2)
    saved = {"lora_down.weight": down, "lora_up.weight": up, "lora_up.scale_weight": torch.tensor(0.5)}
    return saved, up.float().flatten(1) @ down.float().flatten(1) * 0.5


def _with_bias(layer, draw):
    (saved, change), bias = _factors(layer, draw), draw(len(layer.weight))
    return saved | {"diff_b": bias}, change, bias


KINDS = {
    "factors": _factors,
    "factors and bias": _with_bias,
    "fp8": _fp8,
    "tucker": _tucker,
    "loha": _loha,
    "loha tucker": lambda layer, draw: _loha(layer, draw, tucker=True),
    "lokr": _lokr,
    "lokr whole": lambda layer, draw: _lokr(layer, draw, whole=True),
    "lokr tucker": lambda layer, draw: _lokr(layer, draw, tucker=True),
    "dora rows": _dora(_factors, 0),
    "dora columns": _dora(_factors, 1),
    "dora loha": _dora(_loha, 0),
    "dora lokr": _dora(_lokr, 1),
    "diff": _whole("diff", "diff_b"),
    "norm": _whole("w_norm", "b_norm"),
    "replaced": _whole("weight", "bias", replaces=True),
}


@torch.no_grad()
def make(layers, kind, seed=0):
    """A file's tensors for `layers`, which are by name, and what it adds to each weight and bias."""
    generator, state, added = torch.Generator().manual_seed(seed), {}, {}
    for name, layer in layers.items():
        saved, *changes = KINDS[kind](layer, lambda *shape: torch.randn(shape, generator=generator) * 0.2)
        state |= {f"{name}.{key}": tensor for key, tensor in saved.items()}
        added |= {f"{name}.weight": changes[0].reshape(layer.weight.shape)}
        added |= {f"{name}.bias": bias for bias in changes[1:]}
    assert state
    return state, added


def layers_of(pipe, pattern):
    models = {name: model for name, model in pipe.components.items() if isinstance(model, nn.Module)}
    named = (item for name, model in models.items() for item in model.named_modules(prefix=name))
    return {name: each for name, each in named if re.match(pattern, name) and getattr(each, "weight", None) is not None}


@torch.no_grad()
def merged(pipe, *scaled):
    """A twin, with each of the changes added to its weights at its scale."""
    twin = copy.deepcopy(pipe)
    for added, scale in scaled:
        for key, change in added.items():
            component, *path, attribute = key.split(".")
            layer = getattr(twin, component).get_submodule(".".join(path))
            if getattr(layer, attribute) is None:
                setattr(layer, attribute, nn.Parameter(torch.zeros_like(change)))
            getattr(layer, attribute).add_(change * scale)
    return twin


def assert_merged(name, pipe, *scaled, **keywords):
    expected = picture(name, merged(built(name), *scaled))
    assert np.abs(expected - base_picture(name)).max() > 2e-3
    np.testing.assert_allclose(picture(name, pipe, **keywords), expected, atol=1e-4)
