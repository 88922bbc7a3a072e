"""Call oneDNN directly for float32 on a CPU. Inductor does so only for weights that are frozen into the graph."""

from __future__ import annotations

import torch
from torch import fx

from hotblocks import _torch
from hotblocks.compiler.environment import cpu_name
from hotblocks.compiler.rewrites.editing import arguments, calls_to, is_cpu_float32, replace, traced

aten = torch.ops.aten
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


def _has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def use_onednn_convolutions(graph: fx.Graph) -> bool:
    """Keeps activations channels-last throughout, without a channels-last copy of every weight in the graph."""
    changed = False
    for node in calls_to(graph, aten.conv2d.default) if _has_onednn() else []:
        given = arguments(node)
        if is_cpu_float32(node) and traced(node).ndim == 4:
            # An operator takes one number for both axes; oneDNN wants two.
            geometry = [(list(given[name]) * 2)[:2] for name in ("padding", "stride", "dilation")]
            operands = (given["input"], given["weight"], given["bias"], *geometry, given["groups"])
            replace(node, convolve, *operands)
            changed = True
    return changed


def convolve(image: fx.Proxy, *operands: object) -> fx.Proxy:
    _, convolution = _torch.onednn_operators()
    channels_last = aten.contiguous.default(image, memory_format=torch.channels_last)
    return convolution(channels_last, *operands, *_NO_ACTIVATION)


def use_onednn_linears(graph: fx.Graph) -> bool:
    """torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's processors."""
    if not (_has_onednn() and "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    changed = False
    linear, _ = _torch.onednn_operators()
    for node in calls_to(graph, aten.linear.default):
        given = arguments(node)
        is_plain_layer = traced(given["input"]).ndim >= 2 and traced(given["weight"]).ndim == 2
        if is_cpu_float32(node) and is_plain_layer and (given["bias"] is None or traced(given["bias"]).ndim == 1):
            replace(node, linear, given["input"], given["weight"], given["bias"], *_NO_ACTIVATION)
            changed = True
    return changed
