"""The tiny pipelines of the matrix, and what each draws."""

import copy
import functools

import diffusers
import tiny_pipelines
import torch
from loras import make_lora

STEPS = 6
# Any change is under this threshold, so rounding cannot decide a step differently in two runs.
STEP_CACHE = "1e9,warmup_steps=2,max_in_a_row=1"
PROMPTS = ("a bear on the left", "an owl", "two herons by a lake")
# The transformers get odd numbers of tokens, which two ranks cannot share evenly.
_CALLS = {
    "sd": {"height": 32, "width": 32, "negative_prompt": "blurry", "guidance_scale": 3.0},
    "flux": {"height": 28, "width": 20, "max_sequence_length": 23},
    "qwen_image": {"height": 192, "width": 320, "negative_prompt": "blurry", "true_cfg_scale": 4.0},
    "wan": {"height": 48, "width": 48, "num_frames": 1, "negative_prompt": "blurry", "max_sequence_length": 23},
}


@functools.cache
def _built(family):
    if family == "qwen_image":
        # Wider, or in int4 it would fit whole in the least that its text encoder needs.
        parts = tiny_pipelines.build("qwen_edit", num_attention_heads=4).components
        return diffusers.QwenImagePipeline(**{name: part for name, part in parts.items() if name != "processor"})
    # int4 takes only layers whose width is a multiple of 32.
    return tiny_pipelines.build(family, **{"attention_head_dim": 16} if family == "wan" else {})


def fresh(family):
    return copy.deepcopy(_built(family))


def lora(family, **settings):
    return make_lora(_built(family), **settings)


def draw(pipe, family, number):
    """The last latents as well as the picture, since a random decoder can hide much."""
    latents = []
    pipe.set_progress_bar_config(disable=True)
    result = pipe(
        prompt=PROMPTS[number],
        generator=torch.Generator().manual_seed(number),
        num_inference_steps=STEPS,
        output_type="np",
        callback_on_step_end=lambda _, step, timestep, tensors: latents.append(tensors["latents"].cpu()) or {},
        **_CALLS[family],
    )
    return latents[-1], torch.as_tensor(tiny_pipelines.pixels(result))
