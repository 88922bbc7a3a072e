"""ControlNets. Each takes what its denoiser takes, and a condition."""

import torch

from every_model import image_transformers as transformers
from every_model import unets
from every_model.recipe import BLOCKS, CHANNELS, TEXT, WIDTH, Recipe, image, model_class, prompt, timestep, tiny, video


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


def _unions(shape):
    keywords = _union(shape)
    own = ("controlnet_cond", "control_type", "control_type_idx")
    return keywords | {name: [keywords[name]] * 2 for name in own} | {"conditioning_scale": [0.8, 0.5]}


def _sparse(shape):
    condition = {"controlnet_cond": video(shape, 2), "conditioning_mask": video(shape, 2, 1).gt(0).float()}
    return unets.animatediff(shape) | condition | {"conditioning_scale": 0.8}


def _xs(shape):
    return unets.sd(shape) | {"controlnet_cond": _pixels(shape), "conditioning_scale": 0.8}


def _with_xs_adapter(cls):
    unet = tiny("UNet2DConditionModel", **_XS, attention_head_dim=2, num_attention_heads=None)
    return model_class("UNetControlNetXSModel").from_unet(unet, cls.from_unet(unet, size_ratio=0.5, **_EMBEDDING))


def _cosmos(shape):
    return {
        **{name: video(shape) for name in ("controls_latents", "latents")},
        "timestep": timestep(1, 0.5),
        "encoder_hidden_states": prompt(shape, 1),
        "condition_mask": video(shape, 1, 1).gt(0).float(),
        "padding_mask": torch.zeros(1, 1, 8 * shape.height, 8 * shape.width),
        "conditioning_scale": 0.8,
    }


_EMBEDDING = {"conditioning_embedding_out_channels": (8, 8)}
_SD = unets.SD_DOWN | _EMBEDDING
_UNION = unets.SDXL_DOWN | _EMBEDDING | {"num_trans_channel": 16, "num_proj_channel": 16, "num_trans_head": 2}
_HUNYUAN = transformers.HUNYUAN_DIT | {"transformer_num_layers": 2 * BLOCKS + 2}
_XS = {"block_out_channels": (WIDTH, WIDTH), "norm_num_groups": 4, "cross_attention_dim": TEXT}
_XS |= {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
}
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
        _HUNYUAN,
        remark=transformers.FIXED_PROMPT,
    ),
    Recipe("controlnet_z_image", "ZImageControlNetModel", _z_image, construct=_build_z_image),
    Recipe(
        "controlnet_cosmos",
        "CosmosControlNetModel",
        _cosmos,
        {"in_channels": 2 * CHANNELS, "latent_channels": CHANNELS + 2, "model_channels": WIDTH, "adaln_lora_dim": 8},
    ),
    Recipe(
        "controlnet_hunyuan_dit_multi",
        "HunyuanDiT2DMultiControlNetModel",
        _twice(_controlled(transformers.hunyuan_dit)),
        construct=_pair("HunyuanDiT2DControlNetModel", _HUNYUAN),
        remark=transformers.FIXED_PROMPT,
    ),
    Recipe(
        "controlnet_qwen_image_multi",
        "QwenImageMultiControlNetModel",
        _twice(_qwen),
        construct=lambda multi: multi([tiny("QwenImageControlNetModel", **transformers.QWEN)]),  # It takes only one.
    ),
    Recipe(
        "controlnet_union_multi", "MultiControlNetUnionModel", _unions, construct=_pair("ControlNetUnionModel", _UNION)
    ),
    Recipe(
        "controlnet_sparse",
        "SparseControlNetModel",
        _sparse,
        unets.SD_DOWN
        | {"down_block_types": ("CrossAttnDownBlockMotion", "DownBlockMotion"), "motion_num_attention_heads": 2},
    ),
    Recipe(
        "controlnet_xs",
        "UNetControlNetXSModel",
        _xs,
        _XS
        | {
            "ctrl_block_out_channels": (16, 16),
            "ctrl_conditioning_embedding_out_channels": (8, 8),
            "ctrl_max_norm_num_groups": 4,
        },
    ),
    Recipe(
        "controlnet_xs_adapter",
        "ControlNetXSAdapter",
        _xs,
        construct=_with_xs_adapter,
        remark="It cannot be called, so the `UNetControlNetXSModel` that is made from it is checked.",
    ),
]
