"""A nearest 2x upsample followed by a 3x3 convolution, as one strided transposed convolution: 2.25x less work.

Neighbouring pixels of the upsampled image are equal, so the taps that fall on one source pixel can be added first.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from hotblocks.compiler.rewrites.editing import arguments, calls_to, replace, traced

aten = torch.ops.aten


def fold_upsampling(graph: fx.Graph) -> bool:
    changed = False
    for node in calls_to(graph, aten.conv2d.default):
        given = arguments(node)
        upsample = given["input"]
        # cuDNN's transposed convolutions may be slower than the ones that they would replace.
        if traced(node).is_cpu and doubles_by_repeating(upsample) and is_plain_3x3(given):
            replace(node, _convolve_small_image, upsample.args[0], given["weight"], given["bias"], traced(node).dtype)
            changed = True
    return changed


def doubles_by_repeating(node: fx.Node) -> bool:
    if node.target != aten.upsample_nearest2d.vec or len(node.users) != 1:
        return False
    return list(arguments(node)["scale_factors"] or ()) == [2.0, 2.0]


def is_plain_3x3(given: dict[str, Any]) -> bool:
    geometry = {*given["stride"], *given["padding"], *given["dilation"], given["groups"]}
    return traced(given["weight"]).shape[2:] == (3, 3) and geometry == {1}


def _convolve_small_image(image: Any, weight: Any, bias: Any, dtype: torch.dtype) -> Any:
    # Along an axis, taps (a, b, c) become (c, b + c, a + b, a): the flipped kernel, added to itself one place on.
    # In half precision the sums are made in float32, and so are rounded once.
    kernel = aten.flip.default(aten.to.dtype(weight, torch.promote_types(dtype, torch.float32)), [2, 3])
    for before, after in (([1, 0], [0, 1]), ([0, 0, 1, 0], [0, 0, 0, 1])):
        kernel = aten.constant_pad_nd.default(kernel, before) + aten.constant_pad_nd.default(kernel, after)
    return aten.conv_transpose2d.input(
        image, aten.transpose.int(aten.to.dtype(kernel, dtype), 0, 1), bias, [2, 2], [1, 1]
    )
