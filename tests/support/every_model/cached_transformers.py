"""Transformers that keep keys and values. As in their pipelines, one call fills the cache and the next reads it."""

import torch
from diffusers.models import transformers

from every_model.recipe import BLOCKS, CHANNELS, TEXT, Recipe, mask, prompt, timestep, video


def _qwen21(shape):
    return {
        "hidden_states": torch.randn(1, shape.patches, CHANNELS),
        "encoder_hidden_states": prompt(shape, 1),
        "encoder_hidden_states_mask": mask(shape, 1),
        "timestep": timestep(1, 0.5),
        "img_shapes": [[(1, shape.height // 2, shape.width // 2)]],
        "img_mask": torch.arange(shape.prompt + shape.patches // 4)[None] >= shape.prompt,
    }


def _call_qwen21(model, keywords):
    cache = transformers.transformer_qwenimage21.QwenImage21KVCache(BLOCKS)
    return [model(**keywords, kv_cache=cache, kv_cache_mode=mode) for mode in ("extract", "cached")]


def _far(shape):
    return {
        "hidden_states": video(shape).transpose(1, 2).contiguous(),
        "encoder_hidden_states": prompt(shape, 1),
        "timestep": torch.full((1, shape.frames), 500.0),
        "r_timestep": torch.full((1, shape.frames), 250.0),
    }


def _call_far(model, keywords):
    latents = keywords["hidden_states"]
    frames, room = latents.shape[1], (2, 1, 2, latents[0, :, 0].numel(), 16)
    cache = {n: {kind: latents.new_zeros(room) for kind in ("full_cache", "compressed_cache")} for n in range(BLOCKS)}
    for chunks, fills in enumerate((True, False)):
        flag = {"num_cached_chunks": chunks, "is_cache_step": fills}
        output, _ = model(**keywords, chunk_partition=[frames] * (chunks + 1), kv_cache=cache, kv_cache_flag=flag)
    return output


def _animate2(shape):
    sizes = torch.tensor([[shape.frames, shape.height // 2, shape.width // 2]])
    return {
        **{name: list(video(shape)) for name in ("hidden_states", "condition_latents")},
        "timestep": timestep(1),
        "encoder_hidden_states": list(prompt(shape, 1)),
        "encoder_hidden_states_image": torch.randn(1, 5, 1280),
        "seq_len": shape.frames * shape.patches,
        **dict.fromkeys(["offset_grid_sizes", "reference_grid_sizes"], sizes),
        "origin_len": 4 * shape.frames - 3,
        "origin_area": (8 * shape.height, 8 * shape.width),
    }


def _call_animate2(model, keywords):
    frames, rows, columns = keywords["offset_grid_sizes"][0].tolist()
    with torch.compiler.set_stance("force_eager"):  # The model would generate code to make the same mask.
        model.block_masks[frames, rows * columns] = model.create_mask(frames, rows * columns, "cpu")
    cache = transformers.transformer_wan_animate_2.WanAnimate2KVCache(BLOCKS)
    return [model(**keywords, kv_cache=cache, kv_cache_mode=mode) for mode in ("extract", "cached")]


def _refiner(shape):
    tokens = shape.frames * shape.patches
    return {
        "hidden_states": torch.randn(1, tokens, CHANNELS),
        "encoder_hidden_states": prompt(shape, 1),
        "encoder_attention_mask": mask(shape, 1),
        "timestep": torch.full((1, tokens), 500.0),
        "video_rotary_emb": (1, list(range(shape.frames)), shape.height // 2, shape.width // 2, "cpu", 24),
    }


def _call_refiner(model, keywords):
    cache = transformers.transformer_sana_wm_refiner.SanaWMRefinerKVCache(BLOCKS)
    cache.sink_pe = model.build_rotary_emb_for_absolute_positions(*keywords["video_rotary_emb"])
    keywords = keywords | {"video_rotary_emb": cache.sink_pe, "kv_cache": cache}
    first = model(**keywords, kv_cache_mode="capture_pre_rope")
    for layer in cache.layer_caches:
        layer.store_sink(*layer.get_captured_pre_rope())
    return first, model(**keywords, kv_cache_mode="inject")


_ANIMATE2 = {"in_dim": 2 * CHANNELS, "out_dim": CHANNELS, "text_len": 16}
_AUDIO = {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}

RECIPES = [
    Recipe("qwen_image21", "QwenImage21Transformer2DModel", _qwen21, {"context_in_dim": TEXT}, call=_call_qwen21),
    Recipe("anyflow_far", "AnyFlowFARTransformer3DModel", _far, call=_call_far),
    Recipe("wan_animate2", "WanAnimate2Transformer3DModel", _animate2, _ANIMATE2, call=_call_animate2),
    Recipe("sana_wm_refiner", "SanaWMLTX2RefinerTransformer3DModel", _refiner, _AUDIO, call=_call_refiner),
]
