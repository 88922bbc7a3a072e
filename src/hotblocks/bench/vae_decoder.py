"""The decoding half of Stable Diffusion's autoencoder, as a model that every peer can call, compile and export."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from diffusers import AutoencoderKL


class VaeDecoder(AutoencoderKL):
    """An `AutoencoderKL` with no encoder, whose `forward` decodes."""

    # diffusers reads a config's keys from the signature.
    @wraps(AutoencoderKL.__init__)  # type: ignore[misc]
    def __init__(self, **config: Any) -> None:
        super().__init__(**config)
        self.encoder = self.quant_conv = None

    def forward(self, latents: torch.Tensor, return_dict: bool = True) -> Any:
        return self.decode(latents, return_dict=return_dict)
