"""The formats. Each holds a matrix as `codes`, a byte for one or two weights, and `scale`, in the model's dtype.

fp8 is held as bytes too, since `model.to(dtype)` would widen a tensor of any floating type.
"""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks.errors import HotblocksError, first_line

GROUP = 32  # int4 weights that share a scale. In the other formats, a row does.
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
_ROUNDED_AT_ONCE = 2**20  # torchao makes several float32 copies of what it is given
_FIRST_GPU_WITH_FP8 = (8, 9)


def check_installed() -> None:
    if importlib.util.find_spec("torchao") is None:
        raise HotblocksError("`quantize` needs torchao, which is not installed. Run: pip install 'hotblocks[quantize]'")


def check_device(form: str, device: torch.device) -> None:
    """Refuses fp8 on a device that cannot convert it. Weights are widened before they are multiplied."""
    if form != "fp8" or device.type == "cpu":
        return
    if device.type != "cuda":
        why = f"{device.type} devices have no fp8 that hotblocks can use"
    elif torch.version.hip is None and torch.cuda.get_device_capability(device) < _FIRST_GPU_WITH_FP8:
        why = f"{torch.cuda.get_device_name(device)} has no fp8, which came with compute capability 8.9 (RTX 40, H100)"
    else:
        return
    raise HotblocksError(f'{why}. Use quantize="int8" (--quantize int8), which is as small and more exact.')


def can_hold(form: str, columns: int) -> bool:
    return form != "int4" or columns % GROUP == 0


def blank(form: str, rows: int, columns: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Uninitialised codes and scale for a matrix of this size."""
    width, groups = (columns // 2, columns // GROUP) if form == "int4" else (columns, 1)
    codes = torch.empty(rows, width, dtype=torch.int8 if form == "int8" else torch.uint8, device=device)
    return codes, torch.empty(rows, groups, dtype=dtype, device=device)


def encode(form: str, matrix: Tensor, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """What torchao makes of the matrix in `dtype`. No row depends on another, so it takes a few at a time."""
    rows, columns = matrix.shape
    codes, scale = blank(form, rows, columns, dtype, device)
    step, layer = max(_ROUNDED_AT_ONCE // columns, 1), nn.Linear(1, 1, bias=False, device="meta")
    torchao, config = _torchao(), _config(form)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        layer.weight = nn.Parameter(matrix[part].to(device, dtype).contiguous(), requires_grad=False)
        torchao.quantize_(layer, config)
        rounded: Any = layer.weight
        codes[part], scale[part] = pack(form, rounded.qdata, rounded.scale), rounded.scale
    return codes, scale


def pack(form: str, values: Tensor, scale: Tensor) -> Tensor:
    """The codes for torchao's `qdata`."""
    if form == "fp8":  # torchao divides a row of zeros by its scale of zero
        return values.view(torch.uint8).where(scale != 0, 0)
    if form == "int4":  # A byte pairs the two halves of a group, so that each half unpacks as one vector.
        low, high = (values + 8).to(torch.uint8).unflatten(1, (-1, 2, GROUP // 2)).unbind(2)
        return (low | high << 4).flatten(1)
    return values


def decode(form: str, codes: Tensor, scale: Tensor) -> Tensor:
    if form == "int4":
        pairs = codes.unflatten(1, (-1, GROUP // 2))
        values = torch.cat([pairs & 15, pairs >> 4], dim=2).to(scale.dtype) - 8
        return (values * scale.unsqueeze(2)).flatten(1)
    return (codes.view(torch.float8_e4m3fn) if form == "fp8" else codes).to(scale.dtype) * scale


def _config(form: str) -> Any:
    """torchao's config for a format, told not to change Inductor's global settings or turn TF32 on."""
    torchao = _torchao()
    if form == "int4":  # Int4WeightOnlyConfig's layouts each need one vendor's kernels.
        return torchao.IntxWeightOnlyConfig(INT4, torchao.PerGroup(GROUP), version=2)
    if form == "fp8":
        return torchao.Float8WeightOnlyConfig(torch.float8_e4m3fn, set_inductor_config=False, version=2)
    return torchao.Int8WeightOnlyConfig(set_inductor_config=False, version=2)


def _torchao() -> Any:
    try:
        from torchao import quantization
    except Exception as error:  # One that was built for another torch fails in many ways.
        raise HotblocksError(
            f"`quantize` cannot import torchao ({first_line(error)}). Run: pip install -U torchao"
        ) from None
    return quantization
