"""ControlNets. Each takes what its denoiser takes, and a condition."""

import torch

from every_model import image_transformers as transformers
from every_model import unets
from every_model.recipe import BLOCKS, CHANNELS, Recipe, image, tiny


def _controlled(inputs):
    """With a condition that is like the latents."""

    def controlled(shape):
        keywords = inputs(shape)
        return keywords | {"controlnet_cond": torch.randn_like(keywords["hidden_states"]), "conditioning_scale": 0.8}

    return controlled


def _twice(inputs, **more):
    """For two ControlNets in one model."""

    def twice(shape):
        keywords = inputs(shape)
        condition = keywords["controlnet_cond"]
        return keywords | {"controlnet_cond": [condition, -condition], "conditioning_scale": [0.8, 0.5], **more}

    return twice


def _pair(class_name, config):
    return lambda multi: multi([tiny(class_name, **config) for _ in range(2)])


def _pixels(shape):
    return torch.rand(2, 3, 2 * shape.height, 2 * shape.width)


def _sd(shape):
    return unets.sd(shape) | {"controlnet_cond": _pixels(shape), "conditioning_scale": 0.8, "guess_mode": False}


def _union(shape):
    kinds = {"control_type": torch.eye(6)[[1, 1]], "control_type_idx": [1]}
    return unets.sdxl(shape) | kinds | {"controlnet_cond": [_pixels(shape)], "conditioning_scale": [0.8]}


def _z_image(shape):
    return transformers.z_image(shape) | {"control_context": image(shape).unsqueeze(2), "conditioning_scale": 0.8}


def _build_z_image(cls):
    controlnet = tiny(cls.__name__, control_layers_places=list(range(BLOCKS + 1)), control_in_dim=CHANNELS)
    return cls.from_transformer(controlnet, tiny("ZImageTransformer2DModel"))


_EMBEDDING = {"conditioning_embedding_out_channels": (8, 8)}
_SD = unets.SD_DOWN | _EMBEDDING
_UNION = unets.SDXL_DOWN | _EMBEDDING | {"num_trans_channel": 16, "num_proj_channel": 16, "num_trans_head": 2}
_FLUX = {"guidance_embeds": True}
_flux, _sd3, _qwen = map(_controlled, (transformers.flux, transformers.sd3, transformers.qwen))

RECIPES = [
    Recipe("controlnet", "ControlNetModel", _sd, _SD),
    Recipe("controlnet_multi", "MultiControlNetModel", _twice(_sd), construct=_pair("ControlNetModel", _SD)),
    Recipe("controlnet_union", "ControlNetUnionModel", _union, _UNION),
    Recipe("controlnet_flux", "FluxControlNetModel", _flux, _FLUX),
    Recipe(
        "controlnet_flux_multi",
        "FluxMultiControlNetModel",
        _twice(_flux, controlnet_mode=[torch.tensor([0]), torch.tensor([1])]),
        construct=_pair("FluxControlNetModel", _FLUX | {"num_mode": 2}),
    ),
    Recipe("controlnet_sd3", "SD3ControlNetModel", _sd3),
    Recipe("controlnet_sd3_multi", "SD3MultiControlNetModel", _twice(_sd3), construct=_pair("SD3ControlNetModel", {})),
    Recipe("controlnet_qwen_image", "QwenImageControlNetModel", _qwen, transformers.QWEN),
    Recipe("controlnet_sana", "SanaControlNetModel", _controlled(transformers.masked)),
    Recipe(
        "controlnet_hunyuan_dit",
        "HunyuanDiT2DControlNetModel",
        _controlled(transformers.hunyuan_dit),
        transformers.HUNYUAN_DIT | {"transformer_num_layers": 2 * BLOCKS + 2},
        remark=transformers.FIXED_PROMPT,
    ),
    Recipe("controlnet_z_image", "ZImageControlNetModel", _z_image, construct=_build_z_image),
]
