"""Transformers for sound, tokens, embeddings and proteins, and those that are parts of UNets.

A picture's count of patches serves as a length.
"""

from dataclasses import replace

import torch
from diffusers.models import embeddings

from every_model.recipe import BLOCKS, CHANNELS, POOLED, TEXT, WIDTH, Recipe, image, mask, prompt, timestep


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


def _stable_audio3(shape):
    return {
        "hidden_states": torch.randn(2, CHANNELS, shape.patches),
        "timestep": timestep(2, 0.5),
        "encoder_hidden_states": prompt(shape),
        "encoder_attention_mask": mask(shape),
        "global_hidden_states": torch.randn(2, POOLED),
        "local_add_cond": torch.randn(2, CHANNELS + 1, shape.patches),
    }


def _longcat_audio(shape):
    return {
        **{name: torch.randn(2, shape.patches, CHANNELS) for name in ("hidden_states", "latent_cond")},
        "attention_mask": mask(replace(shape, prompt=shape.patches), dtype=torch.bool),
        "timestep": timestep(2, 0.5),
        "encoder_hidden_states": prompt(shape),
        "encoder_attention_mask": mask(shape),
    }


def _music(shape):
    condition = {"encoder_hidden_states": torch.randn(2, shape.patches, TEXT), "timestep": timestep(2, 0.5)}
    return {"hidden_states": torch.randn(2, CHANNELS, shape.patches), **condition}


def _prior(shape):
    batch, fixed = shape.frames - 1, replace(shape, prompt=7)
    return {
        **{name: torch.randn(batch, TEXT) for name in ("hidden_states", "proj_embedding")},
        "timestep": torch.tensor(500),
        "encoder_hidden_states": prompt(fixed, batch),
        "attention_mask": mask(fixed, batch),
    }


def _uvit(shape):
    return {
        "input_ids": torch.randint(16, (2, shape.height, shape.width)),
        "encoder_hidden_states": prompt(shape),
        "pooled_text_emb": torch.randn(2, POOLED),
        "micro_conds": torch.tensor([[shape.width, shape.height, 0.0, 0.0, 6.0]] * 2),
    }


def _protein(shape):
    present = mask(shape, dtype=torch.bool)
    return {
        "bb_ca": prompt(shape, width=3),
        "local_latents": prompt(shape, width=CHANNELS),
        **dict.fromkeys(["bb_ca_time", "local_latents_time"], timestep(2, 0.5)),
        "padding_mask": present,
        "conditioning": {"is_in_context_conditioning": torch.zeros_like(present), "supports_local_latent": present},
    }


def _spatial(shape):
    return {"hidden_states": image(shape, channels=WIDTH), "encoder_hidden_states": prompt(shape, width=WIDTH)}


_IN_UNET = {"in_channels": WIDTH, "out_channels": WIDTH, "norm_num_groups": 4}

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
    Recipe(
        "stable_audio3",
        "StableAudio3DiTModel",
        _stable_audio3,
        {"io_channels": CHANNELS, "embed_dim": WIDTH, "depth": BLOCKS, "cond_token_dim": TEXT}
        | {"global_cond_dim": POOLED, "local_add_cond_dim": CHANNELS + 1, "num_memory_tokens": 4},
    ),
    Recipe(
        "longcat_audio",
        "LongCatAudioDiTTransformer",
        _longcat_audio,
        {"dit_dim": WIDTH, "dit_depth": BLOCKS, "dit_heads": 2, "dit_text_dim": TEXT, "latent_dim": CHANNELS},
    ),
    Recipe(
        "minimax_music3",
        "MiniMaxMusic3Transformer1DModel",
        _music,
        {"condition_dim": TEXT, "ff_inner_dim": 2 * WIDTH, "rotary_dim": 8},
    ),
    Recipe(
        "minimax_music3_depth",
        "MiniMaxMusic3RVQDepthDecoder",
        lambda shape: {"inputs_embeds": prompt(shape, width=WIDTH)},
        {"audio_vocab_size": 16},
    ),
    Recipe(
        "prior",
        "PriorTransformer",
        _prior,
        {"embedding_dim": TEXT, "num_embeddings": 7},
        remark="Its config fixes every size but the batch, which is what differs.",
    ),
    Recipe(
        "uvit",
        "UVit2DModel",
        _uvit,
        {"cond_embed_dim": POOLED, "micro_cond_encode_dim": 8, "micro_cond_embed_dim": 5 * 8, "vocab_size": 16}
        | {"encoder_hidden_size": TEXT, "codebook_size": 16, "block_out_channels": WIDTH, "block_num_heads": 2},
    ),
    Recipe(
        "rfd4_proteina",
        "RFD4ProteinaTransformer",
        _protein,
        dict.fromkeys(["token_dim", "dim_cond", "pair_repr_dim", "t_emb_dim", "tri_mult_c"], WIDTH)
        | {"nlayers": 2 * BLOCKS, "nheads": 2, "latent_dim": CHANNELS, "feats_seq": ("xt_bb_ca", "xt_local_latents")}
        | {"feats_pair_repr": ("xt_bb_ca_pair_dists",)},
        remark="Without chemical annotations.",
    ),
    Recipe("spatial", "Transformer2DModel", _spatial, _IN_UNET),
    Recipe("dreamlite_spatial", "DreamLiteTransformer2DModel", _spatial, _IN_UNET),
    Recipe(
        "dual_spatial",
        "DualTransformer2DModel",
        lambda shape: _spatial(replace(shape, prompt=77 + shape.prompt)),  # The second transformer takes the rest.
        {"in_channels": WIDTH, "norm_num_groups": 4},
    ),
    Recipe(
        "temporal",
        "TransformerTemporalModel",
        lambda shape: {"hidden_states": image(shape, 2 * shape.frames, WIDTH), "num_frames": shape.frames},
        _IN_UNET | {"cross_attention_dim": None},
    ),
]
