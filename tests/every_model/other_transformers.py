"""Transformers for sound and for embeddings. A picture's count of patches serves as a length."""

import torch
from diffusers.models import embeddings

from every_model.recipe import CHANNELS, POOLED, TEXT, WIDTH, Recipe, mask, prompt, timestep


def _stable_audio(shape):
    rotary = embeddings.get_1d_rotary_pos_embed(8, shape.patches + 1, use_real=True, repeat_interleave_real=False)
    return {
        "hidden_states": torch.randn(2, CHANNELS, shape.patches),
        "timestep": timestep(1, 0.5),
        "encoder_hidden_states": prompt(shape),
        "global_hidden_states": torch.randn(2, 1, POOLED),
        "rotary_embedding": rotary,
    }


def _ace_step(shape):
    return {
        "hidden_states": torch.randn(2, shape.patches, CHANNELS),
        "timestep": timestep(2, 0.5),
        "timestep_r": timestep(2, 0.5),
        "encoder_hidden_states": prompt(shape, width=WIDTH),
        "context_latents": torch.randn(2, shape.patches, 2 * CHANNELS),
    }


def _t5_film(shape):
    return {
        "encodings_and_masks": [(prompt(shape, 1, WIDTH), mask(shape, 1, torch.bool))],
        "decoder_input_tokens": torch.randn(1, shape.patches, CHANNELS),
        "decoder_noise_time": timestep(1, 0.5),
    }


RECIPES = [
    Recipe(
        "stable_audio",
        "StableAudioDiTModel",
        _stable_audio,
        {"num_key_value_attention_heads": 1, "cross_attention_input_dim": TEXT, "global_states_input_dim": POOLED},
    ),
    Recipe(
        "ace_step",
        "AceStepTransformer1DModel",
        _ace_step,
        {
            "num_hidden_layers": 6,
            "num_key_value_heads": 1,
            "in_channels": 3 * CHANNELS,
            "audio_acoustic_hidden_dim": CHANNELS,
            "sliding_window": 4,
        },
    ),
    Recipe(
        "t5_film", "T5FilmDecoder", _t5_film, {"input_dims": CHANNELS, "d_model": WIDTH, "d_kv": 16, "d_ff": 2 * WIDTH}
    ),
]
