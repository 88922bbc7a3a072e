"""Transformers for video."""

from dataclasses import replace

import torch
from diffusers.models import embeddings

from every_model.recipe import (
    AXES,
    BLOCKS,
    CHANNELS,
    POOLED,
    SHAPES,
    TEXT,
    WIDTH,
    Recipe,
    grid,
    mask,
    prompt,
    timestep,
    video,
)


def _plain(shape, batch=1):
    return {
        "hidden_states": video(shape, batch),
        "encoder_hidden_states": prompt(shape, batch),
        "timestep": timestep(batch),
    }


def _wan(shape):
    return _plain(shape) | {"timestep": timestep(1, 500)}


def _vace(shape):
    return _wan(shape) | {"control_hidden_states": video(shape), "control_hidden_states_scale": torch.ones(BLOCKS + 1)}


def _masked(shape, batch=2, dtype=torch.int64):
    return _plain(shape, batch) | {"encoder_attention_mask": mask(shape, batch, dtype)}


def _hunyuan(shape):
    pooled = torch.randn(1, POOLED)
    return _masked(shape, 1, torch.float32) | {"pooled_projections": pooled, "guidance": torch.tensor([6000.0])}


def _hunyuan15(shape):
    return _masked(shape, 1, torch.float32) | {
        "encoder_hidden_states_2": prompt(shape, 1),
        "encoder_attention_mask_2": mask(shape, 1, torch.float32),
        "image_embeds": torch.zeros(1, 5, TEXT),
    }


def _framepack(shape):
    inputs = _hunyuan(shape) | {"image_embeds": torch.randn(1, 5, TEXT), "indices_latents": torch.arange(shape.frames)}
    for name, frames in (("latents_clean", 2), ("latents_history_2x", 2), ("latents_history_4x", 4)):
        inputs |= {name: video(replace(shape, frames=frames)), f"indices_{name}": torch.arange(frames)}
    return inputs


def _ltx(shape):
    sizes = {"num_frames": shape.frames, "height": shape.height // 2, "width": shape.width // 2}
    tokens = torch.randn(2, shape.frames * shape.patches, CHANNELS)
    return _masked(shape, dtype=torch.bool) | sizes | {"hidden_states": tokens}


def _ltx2(shape):
    return _ltx(shape) | {
        "audio_hidden_states": torch.randn(2, 3 * shape.frames, CHANNELS),
        "audio_encoder_hidden_states": prompt(shape),
        "audio_encoder_attention_mask": mask(shape),
        "encoder_attention_mask": mask(shape),
        "audio_num_frames": 3 * shape.frames,
        "sigma": timestep(),
    }


def _cogvideox(shape):
    size = (shape.height // 2, shape.width // 2)
    return _plain(shape, 2) | {
        "hidden_states": video(shape, 2).transpose(1, 2).contiguous(),
        "timestep": timestep(2, 500),
        "image_rotary_emb": embeddings.get_3d_rotary_pos_embed(16, ((0, 0), size), size, shape.frames),
    }


def _cosmos(shape):
    return _plain(shape) | {"fps": 30, "padding_mask": torch.zeros(1, 1, 8 * shape.height, 8 * shape.width)}


def _kandinsky(shape):
    return _plain(shape) | {
        "hidden_states": video(shape).movedim(1, -1).contiguous(),
        "pooled_projections": torch.randn(1, POOLED),
        "visual_rope_pos": [torch.arange(size) for size in (shape.frames, shape.height // 2, shape.width // 2)],
        "text_rope_pos": torch.arange(shape.prompt),
        "scale_factor": (1, 2, 2),
    }


def _allegro(shape):
    positions = grid(shape.frames, shape.height // 2, shape.width // 2).T[:, None]
    tables = embeddings.get_3d_rotary_pos_embed_allegro(
        96, ((0, 0), (1, 1)), (shape.height // 2, shape.width // 2), shape.frames
    )
    return _masked(shape) | {"image_rotary_emb": (tables[:3], tuple(positions))}


_ADA_SINGLE = {"norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000, "norm_elementwise_affine": False}
_LTX2 = {
    "audio_in_channels": CHANNELS,
    "audio_out_channels": CHANNELS,
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 8,
    "audio_cross_attention_dim": 16,
    "rope_type": "split",
}
_KANDINSKY = {
    "in_text_dim": TEXT,
    "in_text_dim2": POOLED,
    "time_dim": WIDTH,
    "model_dim": WIDTH,
    "ff_dim": 2 * WIDTH,
    "num_text_blocks": BLOCKS,
    "num_visual_blocks": BLOCKS,
}

RECIPES = [
    Recipe("wan", "WanTransformer3DModel", _wan),
    Recipe(
        "wan_vace",
        "WanVACETransformer3DModel",
        _vace,
        {"num_layers": BLOCKS + 1, "vace_layers": list(range(BLOCKS + 1)), "vace_in_channels": CHANNELS},
    ),
    Recipe("hunyuan_video", "HunyuanVideoTransformer3DModel", _hunyuan),
    Recipe(
        "hunyuan_video15",
        "HunyuanVideo15Transformer3DModel",
        _hunyuan15,
        {"text_embed_2_dim": TEXT, "image_embed_dim": TEXT, "patch_size": 2},
    ),
    Recipe(
        "framepack",
        "HunyuanVideoFramepackTransformer3DModel",
        _framepack,
        {"has_image_proj": True, "image_proj_dim": TEXT, "has_clean_x_embedder": True},
    ),
    Recipe(
        "ltx", "LTXVideoTransformer3DModel", lambda shape: _ltx(shape) | {"rope_interpolation_scale": (0.32, 32, 32)}
    ),
    Recipe("ltx2", "LTX2VideoTransformer3DModel", _ltx2, _LTX2),
    Recipe("cogvideox", "CogVideoXTransformer3DModel", _cogvideox, {"use_rotary_positional_embeddings": True}),
    Recipe(
        "allegro",
        "AllegroTransformer3DModel",
        _allegro,
        {"attention_head_dim": 96, "num_attention_heads": 1, "cross_attention_dim": 96},
    ),
    Recipe(
        "anyflow",
        "AnyFlowTransformer3DModel",
        lambda shape: (
            _plain(shape)
            | {
                "hidden_states": video(shape).transpose(1, 2).contiguous(),
                "timestep": torch.full((1, shape.frames), 500.0),
                "r_timestep": torch.full((1, shape.frames), 250.0),
            }
        ),
    ),
    Recipe("chronoedit", "ChronoEditTransformer3DModel", _wan),
    Recipe(
        "consisid",
        "ConsisIDTransformer3DModel",
        _cogvideox,
        {"use_rotary_positional_embeddings": True},
        remark="Without the face encoder.",
    ),
    Recipe("cosmos", "CosmosTransformer3DModel", _cosmos, {"adaln_lora_dim": 8, "max_size": (8, 32, 32)}),
    Recipe(
        "easyanimate",
        "EasyAnimateTransformer3DModel",
        lambda shape: _plain(shape, 2),
        {"patch_size": 2, "mmdit_layers": BLOCKS},
    ),
    Recipe("joyimage", "JoyImageEditTransformer3DModel", _plain, {"rope_dim_list": list(AXES)}),
    Recipe(
        "kandinsky5",
        "Kandinsky5Transformer3DModel",
        _kandinsky,
        _KANDINSKY,
        remark="It rounds its rotary embeddings to bf16, which generated code skips: a relative difference of 1e-4.",
    ),
    Recipe(
        "latte",
        "LatteTransformer3DModel",
        lambda shape: _plain(shape, 2),
        _ADA_SINGLE | {"patch_size": 2, "sample_size": 8, "video_length": 3},
        shapes=(SHAPES[0], replace(SHAPES[1], frames=3)),
        remark="Its config fixes the number of frames.",
    ),
    Recipe(
        "mochi", "MochiTransformer3DModel", lambda shape: _masked(shape, dtype=torch.bool), {"num_layers": BLOCKS + 1}
    ),
    Recipe("motif_video", "MotifVideoTransformer3DModel", lambda shape: _masked(shape, 1, torch.bool)),
    Recipe("pan2", "PAN2Transformer3DModel", _plain),
    Recipe("sana_video", "SanaVideoTransformer3DModel", _masked),
    Recipe("skyreels_v2", "SkyReelsV2Transformer3DModel", _wan),
]
