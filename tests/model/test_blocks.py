"""Blocks are found by structure. The models are at their real size, on the meta device."""

import diffusers
import pytest
import torch
from torch import nn
from toy_models import Block

from hotblocks.model.blocks import find_blocks


def blocks(build):
    with torch.device("meta"):
        return [(block.path, block.symbolic) for block in find_blocks(build())]


@pytest.mark.parametrize(
    ("name", "stacks"),
    [
        ("FluxTransformer2DModel", {"transformer_blocks": 19, "single_transformer_blocks": 38}),
        ("WanTransformer3DModel", {"blocks": 40}),
        ("SanaTransformer2DModel", {"transformer_blocks": 20}),
        ("DiTTransformer2DModel", {"transformer_blocks": 28}),
        ("CogVideoXTransformer3DModel", {"transformer_blocks": 30}),
    ],
)
def test_a_transformer_is_cut_at_its_blocks(name, stacks):
    expected = [(f"{stack}.{index}", True) for stack, depth in stacks.items() for index in range(depth)]
    assert blocks(getattr(diffusers, name)) == expected


def _sdxl_unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        cross_attention_dim=2048,
    )


@pytest.mark.parametrize("build", [diffusers.UNet2DModel, diffusers.ControlNetModel, _sdxl_unet])
def test_a_unet_is_one_block(build):
    assert blocks(build) == [("", False)]


def test_plain_modules():
    assert blocks(lambda: nn.Sequential(Block(), Block())) == [("0", True), ("1", True)]
    assert blocks(lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))) == [("", True)]
    assert blocks(nn.ReLU) == [("", True)]
