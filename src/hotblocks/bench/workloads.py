"""The built-in workloads: real diffusers classes at their real size, with random weights and inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from accelerate import init_empty_weights

from hotblocks.bench.case import Case
from hotblocks.bench.step import Step
from hotblocks.bench.weights import random_weights
from hotblocks.errors import HotblocksError

HEAD_WIDTH = 128  # of all three transformers
DEFAULT_SIDE, TINY_SIDE, TINY_TOKENS = 512, 128, 8
Noise = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Size:
    """A case's settings with the workload's defaults filled in."""

    layers: int
    model_width: int
    batch: int
    height: int
    width: int
    frames: int
    text_tokens: int


@dataclass(frozen=True)
class Workload:
    """A built-in model: its class, its real size, and how to make its config and inputs at any size."""

    model_class: str
    config: Callable[[int, int], dict[str, Any]]  # of layers and width
    inputs: Callable[[Size, Noise], dict[str, Any]]
    layers: int
    model_width: int
    text_tokens: int | None
    width_multiple: int = HEAD_WIDTH
    pixel_multiple: int = 16
    frames: int | None = None
    tiny_config: dict[str, Any] = field(default_factory=dict)
    has_unused_weights: bool = False  # which DDP must be told of
    side: int = DEFAULT_SIDE
    module: str = "diffusers"

    def import_class(self) -> Any:
        return getattr(import_module(self.module), self.model_class)

    def complete(self, case: Case) -> Case:
        """The case, checked, with this workload's defaults filled in."""
        case.refuse("revision", "prompt", *(name for name in ("frames", "text_tokens") if not getattr(self, name)))
        if case.tiny:
            if case.layers not in (None, 1) or case.model_width not in (None, self.width_multiple):
                raise HotblocksError("--tiny sets --layers and --model-width itself. Leave them out, or leave it out.")
            tokens = case.text_tokens or (self.text_tokens and TINY_TOKENS)
            case = replace(case, layers=1, model_width=self.width_multiple, text_tokens=tokens)
        model_width = case.model_width or self.model_width
        if model_width % self.width_multiple or model_width > self.model_width:
            raise HotblocksError(
                f"{case.model} cannot be {model_width} wide. "
                f"Give --model-width a multiple of {self.width_multiple}, up to {self.model_width}."
            )
        side = TINY_SIDE if case.tiny else self.side
        height, width = case.height or side, case.width or side
        if height % self.pixel_multiple or width % self.pixel_multiple:
            raise HotblocksError(
                f"{case.model} cannot take {width}x{height}. Give --height and --width multiples of "
                f"{self.pixel_multiple}."
            )
        if case.frames and case.frames % 4 != 1:
            raise HotblocksError(f"{case.model} cannot take {case.frames} frames. Give --frames 1, 5, 9 and so on.")
        return replace(
            case,
            layers=min(case.layers or self.layers, self.layers),
            model_width=model_width,
            height=height,
            width=width,
            frames=case.frames or self.frames,
            text_tokens=case.text_tokens or self.text_tokens,
        )

    def skeleton(self, case: Case) -> torch.nn.Module:
        """The model with its parameters on the meta device. Rotary tables, which are computed, are real."""
        size = self._size(case)
        model_class = self.import_class()
        config = {**self.config(size.layers, size.model_width), **(self.tiny_config if case.tiny else {})}
        with init_empty_weights(include_buffers=False):
            return model_class(**config).eval()

    def build(self, case: Case) -> torch.nn.Module:
        model, device = self.skeleton(case), torch.device(case.device)
        model.load_state_dict(dict(random_weights(model, device, getattr(torch, case.dtype))), assign=True)
        return model.to(device)

    def step(self, case: Case) -> Step:
        generator, dtype = torch.Generator().manual_seed(0), getattr(torch, case.dtype)
        draw = partial(torch.randn, generator=generator, device="meta" if case.device == "meta" else "cpu")
        inputs = self.inputs(self._size(case), lambda *shape: draw(shape).to(dtype))
        return Step((), {**inputs, "return_dict": False}).map(lambda tensor: tensor.to(case.device))

    def _size(self, case: Case) -> Size:
        settings = vars(self.complete(case))
        return Size(**{name: settings[name] or 1 for name in Size.__annotations__})


def _sd_config(layers: int, width: int) -> dict[str, Any]:
    channels = (width, 2 * width, 4 * width, 4 * width)
    return {"sample_size": 64, "cross_attention_dim": 768, "layers_per_block": layers, "block_out_channels": channels}


def _sd2_config(layers: int, width: int) -> dict[str, Any]:
    head_width = 32 if width % 64 else 64
    heads = tuple(channels // head_width for channels in _sd_config(layers, width)["block_out_channels"])
    # diffusers' `attention_head_dim` is in fact the number of heads.
    changes = {"cross_attention_dim": 1024, "attention_head_dim": heads, "use_linear_projection": True}
    return {**_sd_config(layers, width), **changes}


# Five blocks, each a graph to compile: a downsampler, a resnet, attention, an upsampler and another resnet.
_TINY_UNET = {
    "block_out_channels": (32, 32),
    "layers_per_block": 0,
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "mid_block_type": None,
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "attention_head_dim": 2,
    "norm_num_groups": 8,
}


def _sd_inputs(size: Size, noise: Noise, text_width: int = 768) -> dict[str, Any]:
    return {
        "sample": noise(size.batch, 4, size.height // 8, size.width // 8),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": noise(size.batch, size.text_tokens, text_width),
    }


def _vae_config(layers: int, width: int) -> dict[str, Any]:
    return {
        "block_out_channels": (width, 2 * width, 4 * width, 4 * width),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": layers,
        "latent_channels": 4,
        "sample_size": 512,
    }


def _vae_inputs(size: Size, noise: Noise) -> dict[str, Any]:
    return {"latents": noise(size.batch, 4, size.height // 8, size.width // 8)}


def _transformer_config(layers: int, width: int) -> dict[str, Any]:
    return {"num_layers": layers, "num_attention_heads": width // HEAD_WIDTH}


def _flux_config(layers: int, width: int) -> dict[str, Any]:
    return {**_transformer_config(layers, width), "num_single_layers": 2 * layers, "guidance_embeds": True}


# The flow models scale timestep and guidance by 1,000 in the weights' dtype. These values stay exact in bfloat16, so
# that the reference denoises the same step.
FLOW_TIMESTEP, GUIDANCE = 0.5, 4.0


def _flux_inputs(size: Size, noise: Noise) -> dict[str, Any]:
    rows, columns = size.height // 16, size.width // 16
    latents = noise(size.batch, rows * columns, 64)
    return {
        "hidden_states": latents,
        "encoder_hidden_states": noise(size.batch, size.text_tokens, 4096),
        "pooled_projections": noise(size.batch, 768),
        "timestep": latents.new_full((size.batch,), FLOW_TIMESTEP),
        "guidance": torch.full((size.batch,), GUIDANCE),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).to(latents),
        "txt_ids": latents.new_zeros(size.text_tokens, 3),
    }


def _qwen_inputs(size: Size, noise: Noise) -> dict[str, Any]:
    rows, columns = size.height // 16, size.width // 16
    latents = noise(size.batch, rows * columns, 64)
    return {
        "hidden_states": latents,
        "encoder_hidden_states": noise(size.batch, size.text_tokens, 3584),
        "timestep": latents.new_full((size.batch,), FLOW_TIMESTEP),
        "img_shapes": [[(1, rows, columns)]] * size.batch,
    }


def _wan_config(layers: int, width: int) -> dict[str, Any]:
    return {**_transformer_config(layers, width), "ffn_dim": round(2.7 * width / HEAD_WIDTH) * HEAD_WIDTH}


def _wan_inputs(size: Size, noise: Noise) -> dict[str, Any]:
    return {
        "hidden_states": noise(size.batch, 16, size.frames // 4 + 1, size.height // 8, size.width // 8),
        "timestep": torch.full((size.batch,), 500),
        "encoder_hidden_states": noise(size.batch, size.text_tokens, 4096),
    }


_SD = Workload("UNet2DConditionModel", _sd_config, _sd_inputs, 2, 320, 77, 32, pixel_multiple=8, tiny_config=_TINY_UNET)
WORKLOADS = {
    "sd_unet": _SD,
    "sd2_unet": replace(_SD, config=_sd2_config, inputs=partial(_sd_inputs, text_width=1024)),
    "vae_decoder": Workload(
        "VaeDecoder",
        _vae_config,
        _vae_inputs,
        layers=2,
        model_width=128,
        text_tokens=None,
        width_multiple=32,
        pixel_multiple=8,
        tiny_config={"block_out_channels": (32,) * 4, "layers_per_block": 0, "norm_num_groups": 8},
        side=256,
        module="hotblocks.bench.vae_decoder",
    ),
    # class, config, inputs, layers, width, text tokens
    "flux": Workload("FluxTransformer2DModel", _flux_config, _flux_inputs, 19, 3072, 512),
    # Nothing reads the text that its last block puts out.
    "qwen_image": Workload(
        "QwenImageTransformer2DModel", _transformer_config, _qwen_inputs, 60, 3072, 64, has_unused_weights=True
    ),
    "wan": Workload("WanTransformer3DModel", _wan_config, _wan_inputs, 40, 5120, 512, frames=5),
}
