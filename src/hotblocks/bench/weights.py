"""Seeded random weights, made at the speed of a copy."""

import zlib
from collections.abc import Iterator

import torch

# Drawing billions of numbers takes minutes, so parameters are tiled from one pool. Its length is a prime, so no two
# rows of a matrix start at the same place in it.
POOL_LENGTH = 4_194_301


def random_weights(
    model: torch.nn.Module, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a value for each parameter. Values depend on name and shape alone, so every process gets the same."""
    pool = torch.randn(POOL_LENGTH, generator=torch.Generator().manual_seed(0)).to(device).repeat(2)
    # As `from_pretrained` would leave them.
    kept_in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        stays_fp32 = dtype.itemsize < 4 and not kept_in_fp32.isdisjoint(name.split("."))
        values = torch.empty(parameter.shape, device=device, dtype=torch.float32 if stays_fp32 else dtype)
        # A matrix keeps the variance of its input, a norm's gain is near 1, and a bias is near 0.
        deviation = parameter.shape[1:].numel() ** -0.5 if parameter.ndim > 1 else 0.02
        mean = float(parameter.ndim == 1 and name.endswith("weight"))
        start = zlib.crc32(name.encode()) % POOL_LENGTH
        tile = (pool[start : start + min(POOL_LENGTH, values.numel())] * deviation + mean).to(values.dtype)
        for part in values.view(-1).split(POOL_LENGTH):
            part.copy_(tile[: len(part)])
        yield name, values
