"""Every private torch name that hotblocks uses."""

import torch


def cpu_computes_in(dtype: torch.dtype) -> bool:
    """Whether this CPU has matrix instructions for a half-precision dtype. Without them torch emulates, slowly."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.cpu._is_amx_fp16_supported()
