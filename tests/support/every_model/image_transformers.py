"""Transformers for pictures. The batch is 2 where the pipeline puts both branches of guidance in one call."""

from dataclasses import replace

import torch
from diffusers.models import embeddings

from every_model.recipe import (
    BLOCKS,
    CHANNELS,
    POOLED,
    SHAPES,
    TEXT,
    WIDTH,
    Recipe,
    Shape,
    grid,
    image,
    mask,
    prompt,
    timestep,
)

SQUARES = (SHAPES[0], Shape(12, 12, frames=5, prompt=11))


def plain(shape):
    return {"hidden_states": image(shape), "encoder_hidden_states": prompt(shape), "timestep": timestep()}


def masked(shape):
    return plain(shape) | {"encoder_attention_mask": mask(shape)}


def sd3(shape):
    return plain(shape) | {"pooled_projections": torch.randn(2, POOLED)}


def _packed(shape, channels=CHANNELS):
    return {
        "hidden_states": torch.randn(1, shape.patches, channels),
        "encoder_hidden_states": prompt(shape, 1),
        "timestep": timestep(1, 0.5),
    }


def _with_ids(shape):
    image_ids = grid(1, shape.height // 2, shape.width // 2).float()
    return _packed(shape) | {"img_ids": image_ids, "txt_ids": torch.zeros(shape.prompt, 3)}


def flux(shape):
    return _with_ids(shape) | {"pooled_projections": torch.randn(1, POOLED), "guidance": torch.tensor([3.5])}


def _flux2(shape):
    image_ids, text_ids = grid(1, shape.height // 2, shape.width // 2, 1), grid(1, 1, 1, shape.prompt)
    return _packed(shape) | {"img_ids": image_ids[None], "txt_ids": text_ids[None]}


def _flux3(shape):
    inputs = {key: value[0] if key.endswith("_ids") else value for key, value in _flux2(shape).items()}
    condition = torch.randn_like(inputs["hidden_states"])
    return inputs | {"image_cond_hidden_states": condition, "image_cond_ids": inputs["img_ids"] + 10}


def _chroma(shape):
    return _with_ids(shape) | {"attention_mask": torch.cat([mask(shape, 1), torch.ones(1, shape.patches)], dim=1)}


def _fibo(shape):
    return _with_ids(shape) | {"text_encoder_layers": [prompt(shape, 1) for _ in range(2 * BLOCKS)]}


def qwen(shape):
    sizes = [[(1, shape.height // 2, shape.width // 2)]]
    return _packed(shape, 4 * CHANNELS) | {"encoder_hidden_states_mask": mask(shape, 1), "img_shapes": sizes}


def z_image(shape):
    # It pads prompts to a multiple of 32 tokens, so only a much longer prompt is another size.
    return {
        "x": list(image(shape).unsqueeze(2)),
        "t": timestep(2, 0.5),
        "cap_feats": [torch.randn(4 * shape.prompt, TEXT), torch.randn(shape.prompt, TEXT)],
    }


def _pixart(shape):
    return masked(shape) | {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}}


def _dit(shape):
    return {"hidden_states": image(shape), "timestep": timestep(2, 500), "class_labels": torch.tensor([3, 1000])}


def hunyuan_dit(shape):
    fixed, rows, columns = replace(shape, prompt=7), shape.height // 2, shape.width // 2
    rotary = embeddings.get_2d_rotary_pos_embed(16, ((0, 0), (rows, columns)), (rows, columns), output_type="pt")
    return plain(shape) | {
        "encoder_hidden_states": prompt(fixed, width=WIDTH),
        "text_embedding_mask": mask(fixed),
        "encoder_hidden_states_t5": prompt(fixed),
        "text_embedding_mask_t5": mask(fixed),
        "image_meta_size": torch.tensor([[1024.0, 1024, shape.height, shape.width, 0, 0]] * 2),
        "style": torch.tensor([0, 0]),
        "image_rotary_emb": rotary,
    }


def _lumina(shape):
    rotary = embeddings.get_2d_rotary_pos_embed_lumina(16, 384, 384)
    text = {"encoder_hidden_states": prompt(shape, width=WIDTH), "encoder_mask": mask(shape)}
    return plain(shape) | text | {"image_rotary_emb": rotary, "cross_attention_kwargs": {}}


def _cogview(shape):
    size = torch.tensor([[8.0 * shape.height, 8.0 * shape.width]] * 2)
    return plain(shape) | {"original_size": size, "target_size": size, "crop_coords": torch.zeros(2, 2)}


def _glm(shape):
    prior = {"prior_token_id": torch.randint(16, (2, shape.patches))}
    prior["prior_token_drop"] = torch.zeros(2, shape.patches, dtype=torch.bool)
    return {key: value for key, value in _cogview(shape).items() if key != "original_size"} | prior


def _hidream(shape):
    return {
        "hidden_states": image(shape),
        "timesteps": timestep(),
        "encoder_hidden_states_t5": prompt(shape),
        "encoder_hidden_states_llama3": torch.randn(2, 2, shape.prompt, TEXT),
        "pooled_embeds": torch.randn(2, POOLED),
    }


def _ernie(shape):
    text = {"text_bth": prompt(shape), "text_lens": mask(shape).sum(1)}
    return {"hidden_states": image(shape), "timestep": timestep(), **text}


def _krea(shape):
    positions = torch.cat([torch.zeros(shape.prompt, 3), grid(1, shape.height // 2, shape.width // 2)])
    return _packed(shape) | {
        "encoder_hidden_states": torch.randn(1, shape.prompt, 3, WIDTH),
        "encoder_attention_mask": mask(shape, 1, torch.bool),
        "position_ids": positions,
    }


def _omnigen(shape):
    length = shape.prompt + 1 + shape.patches
    return {
        "hidden_states": image(shape),
        "timestep": timestep(2, 0.5),
        "input_ids": torch.randint(16, (2, shape.prompt)),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": torch.ones(2, length, length).tril(),
        "position_ids": torch.arange(length).repeat(2, 1),
    }


def _fibo2(shape):
    return {
        "hidden_states": image(shape),
        "encoder_attention_mask": mask(shape, dtype=torch.bool),
        "encoder_hidden_states": torch.randn(2, BLOCKS + 1, shape.prompt, TEXT),
        "timestep": timestep(2, 0.5),
    }


QWEN = {"in_channels": 4 * CHANNELS}
HUNYUAN_DIT = {"patch_size": 2, "cross_attention_dim_t5": TEXT, "text_len": 7, "text_len_t5": 7}
FIXED_PROMPT = "Its config fixes the prompt's length."
_LUMINA = {"num_kv_heads": 1, "multiple_of": 16}
_COGVIEW = {"condition_dim": 8}
_PHI_ROPE = {"long_factor": [1.0] * 8, "short_factor": [1.0] * 8, "type": "su"}

RECIPES = [
    Recipe("sd3", "SD3Transformer2DModel", sd3, {"num_layers": BLOCKS + 1, "qk_norm": "rms_norm"}),
    Recipe("flux", "FluxTransformer2DModel", flux, {"guidance_embeds": True}),
    Recipe(
        "flux2",
        "Flux2Transformer2DModel",
        lambda shape: _flux2(shape) | {"guidance": torch.tensor([4.0])},
        {"axes_dims_rope": (4, 4, 4, 4)},
    ),
    Recipe("flux3", "Flux3Transformer2DModel", _flux3, {"axes_dims_rope": (4, 4, 4, 4), "cond_in_channels": CHANNELS}),
    Recipe("qwen_image", "QwenImageTransformer2DModel", qwen, QWEN),
    Recipe("z_image", "ZImageTransformer2DModel", z_image),
    Recipe("sana", "SanaTransformer2DModel", masked),
    Recipe("pixart", "PixArtTransformer2DModel", _pixart, {"sample_size": 8}),
    Recipe("dit", "DiTTransformer2DModel", _dit, {"sample_size": 8}, shapes=SQUARES, remark="It takes only squares."),
    Recipe(
        "auraflow", "AuraFlowTransformer2DModel", plain, {"num_mmdit_layers": BLOCKS, "num_single_dit_layers": BLOCKS}
    ),
    Recipe("bria", "BriaTransformer2DModel", _with_ids),
    Recipe("bria_fibo", "BriaFiboTransformer2DModel", _fibo, {"text_encoder_dim": TEXT}),
    Recipe(
        "chroma", "ChromaTransformer2DModel", _chroma, {"approximator_hidden_dim": WIDTH, "approximator_layers": BLOCKS}
    ),
    Recipe("cogview3", "CogView3PlusTransformer2DModel", _cogview, _COGVIEW),
    Recipe("cogview4", "CogView4Transformer2DModel", _cogview, _COGVIEW | {"rope_axes_dim": (256, 256)}),
    Recipe("ernie_image", "ErnieImageTransformer2DModel", _ernie, {"ffn_hidden_size": 2 * WIDTH, "text_in_dim": TEXT}),
    Recipe("glm_image", "GlmImageTransformer2DModel", _glm, _COGVIEW | {"prior_vq_quantizer_codebook_size": 16}),
    Recipe(
        "hidream",
        "HiDreamImageTransformer2DModel",
        _hidream,
        {
            "patch_size": 2,
            "caption_channels": [TEXT, TEXT],
            "text_emb_dim": POOLED,
            "axes_dims_rope": (8, 4, 4),
            "max_resolution": (20, 20),
            "llama_layers": [0, 1] * BLOCKS,
        },
    ),
    Recipe(
        "hunyuan_dit",
        "HunyuanDiT2DModel",
        hunyuan_dit,
        HUNYUAN_DIT | {"num_layers": 2 * BLOCKS + 2},
        remark=FIXED_PROMPT,
    ),
    Recipe("hunyuan_image", "HunyuanImageTransformer2DModel", masked, {"rope_axes_dim": (8, 8)}),
    Recipe(
        "krea2",
        "Krea2Transformer2DModel",
        _krea,
        {
            "num_key_value_heads": 1,
            "text_hidden_dim": WIDTH,
            "num_text_layers": 3,
            "text_num_attention_heads": 2,
            "text_num_key_value_heads": 2,
            "text_intermediate_size": 2 * WIDTH,
            "num_layerwise_text_blocks": BLOCKS,
            "num_refiner_text_blocks": BLOCKS,
        },
    ),
    Recipe("longcat_image", "LongCatImageTransformer2DModel", _with_ids),
    Recipe("lumina", "LuminaNextDiT2DModel", _lumina, _LUMINA),
    Recipe("lumina2", "Lumina2Transformer2DModel", masked, _LUMINA),
    Recipe(
        "omnigen",
        "OmniGenTransformer2DModel",
        _omnigen,
        {
            "num_key_value_heads": 2,
            "vocab_size": 16,
            "pad_token_id": 0,
            "rope_scaling": _PHI_ROPE,
            "pos_embed_max_size": 16,
        },
    ),
    Recipe("ovis_image", "OvisImageTransformer2DModel", _with_ids),
    Recipe(
        "prx",
        "PRXTransformer2DModel",
        lambda shape: plain(shape) | {"attention_mask": mask(shape, 2, torch.bool)},
        {"context_in_dim": TEXT, "depth": BLOCKS, "axes_dim": [8, 8]},
    ),
    Recipe(
        "bria_fibo2", "BriaFibo2Transformer2DModel", _fibo2, {"n_layers": 2 * BLOCKS, "injection_layer_ids": (1, 3, 5)}
    ),
    Recipe(
        "nucleus_moe",
        "NucleusMoEImageTransformer2DModel",
        lambda shape: qwen(shape) | {"encoder_hidden_states_mask": mask(shape, 1, torch.bool)},
        # It rounds the width of a dense layer down to a multiple of 128.
        QWEN
        | {"num_layers": 2 * BLOCKS + 1, "mlp_ratio": 6.0}
        | {"num_experts": 4, "moe_intermediate_dim": 16, "capacity_factors": 2.0},
    ),
]
