"""Transformers for video that also take sound, a camera, a pose or earlier frames."""

from dataclasses import replace

import torch

from every_model.recipe import AXES, BLOCKS, CHANNELS, POOLED, TEXT, WIDTH, Recipe, Shape, mask, prompt, timestep, video


def _plain(shape):
    return {"hidden_states": video(shape), "encoder_hidden_states": prompt(shape, 1), "timestep": timestep(1)}


def _helios(shape):
    inputs = _plain(shape) | {"indices_hidden_states": torch.arange(shape.frames)[None] + 8}
    for term, frames in (("short", 2), ("mid", 2), ("long", 4)):
        inputs[f"latents_history_{term}"] = video(replace(shape, frames=frames))
        inputs[f"indices_latents_history_{term}"] = torch.arange(frames)[None]
    return inputs


def _wan_animate(shape):
    return _plain(shape) | {
        "hidden_states": video(shape, channels=2 * CHANNELS + 4),
        "encoder_hidden_states_image": torch.randn(1, 5, TEXT),
        "pose_hidden_states": video(replace(shape, frames=shape.frames - 1)),
        "face_pixel_values": torch.randn(1, 3, 4 * shape.frames - 7, 16, 16),
    }


def _channels_last(shape, channels=CHANNELS):
    return torch.randn(1, shape.frames, shape.height, shape.width, channels)


def _kandinsky6(shape):
    return _plain(shape) | {
        "hidden_states": _channels_last(shape, 2 * CHANNELS + 1),
        "audio_hidden_states": torch.randn(1, 3 * shape.frames, CHANNELS),
        "pooled_projections": torch.randn(1, POOLED),
    }


def _speech_to_video(shape):
    def positions(frames, patch):
        return [torch.arange(size) for size in (frames, shape.height // patch, shape.width // patch)]

    return _plain(shape) | {
        "hidden_states": _channels_last(shape),
        "audio_hidden_states": torch.randn(1, 4 * shape.frames, POOLED),
        "reference_hidden_states": _channels_last(replace(shape, frames=1)),
        "memory_hidden_states": tuple(_channels_last(replace(shape, frames=frames)) for frames in (4, 2, 1)),
        "pooled_projections": torch.randn(1, POOLED),
        "visual_rope_pos": positions(shape.frames, 2),
        "reference_rope_pos": positions(1, 2),
        "memory_rope_pos": [positions(1, patch) for patch in (8, 4, 2)],
        "text_rope_pos": torch.arange(shape.prompt),
        "audio_rope_pos": torch.arange(4 * shape.frames),
    }


def _sana_wm(shape):
    poses = torch.eye(4).repeat(1, shape.frames, 1, 1)
    poses[..., :3, 3] = 0.1 * torch.randn(shape.frames, 3)
    lens = torch.tensor([8.0, 8.0, shape.width / 2, shape.height / 2]).expand(1, shape.frames, 4)
    return _plain(shape) | {
        "timestep": torch.full((1, 1, shape.frames), 500.0),
        "encoder_hidden_states": prompt(shape, 1)[:, None],
        "mask": mask(shape, 1),
        "camera_conditions": torch.cat([poses.flatten(2), lens], dim=-1),
        "chunk_plucker": video(shape, channels=48),
    }


_KANDINSKY_SIZES = {"in_visual_dim": CHANNELS, "out_visual_dim": CHANNELS, "time_dim": WIDTH, "model_dim": WIDTH}
_KANDINSKY_SIZES |= {"ff_dim": 2 * WIDTH, "num_visual_blocks": BLOCKS}
_KANDINSKY = _KANDINSKY_SIZES | {"in_text_dim": TEXT, "in_text_dim2": POOLED, "num_text_blocks": BLOCKS}
_FIRST = Shape(8, 8, frames=3, prompt=7)
_EIGHTS = (_FIRST, Shape(16, 24, frames=5, prompt=11))  # for those that need multiples of 8
_WAN_ANIMATE = {
    "in_channels": 2 * CHANNELS + 4,
    "latent_channels": CHANNELS,
    "image_dim": TEXT,
    "motion_encoder_channel_sizes": {"4": 4, "8": 4, "16": 4},
    "motion_dim": 4,
    "inject_face_latents_blocks": 1,
    **dict.fromkeys(["motion_encoder_size", "motion_style_dim", "motion_encoder_dim"], 16),
    "face_encoder_hidden_dim": 8,
}

RECIPES = [
    Recipe("helios", "HeliosTransformer3DModel", _helios, {"rope_dim": AXES}),
    Recipe("wan_animate", "WanAnimateTransformer3DModel", _wan_animate, _WAN_ANIMATE),
    Recipe(
        "kandinsky6",
        "Kandinsky6Transformer3DModel",
        _kandinsky6,
        _KANDINSKY | {"in_audio_dim": CHANNELS, "out_audio_dim": CHANNELS},
    ),
    Recipe(
        "kandinsky6_sr",
        "Kandinsky6SRTransformer3DModel",
        lambda shape: {"hidden_states": _channels_last(shape, 2 * CHANNELS + 1), "timestep": timestep(1)},
        _KANDINSKY_SIZES,
        shapes=(_FIRST, Shape(8, 16, frames=5, prompt=11)),
    ),
    Recipe(
        "kandinsky_s2v",
        "KandinskyS2VTransformer3DModel",
        _speech_to_video,
        _KANDINSKY
        | {
            "in_audio_dim": POOLED,
            "num_audio_blocks": BLOCKS,
            "num_visual_blocks": 2 * BLOCKS,
            "audio_inject_layers": (0, 2, 4),
        },
        shapes=_EIGHTS,
    ),
    Recipe(
        "sana_wm",
        "SanaWMTransformer3DModel",
        _sana_wm,
        {"num_layers": 8, "linear_head_dim": 16},
    ),
]
