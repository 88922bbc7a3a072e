"""Which schedulers give a right picture in a pipeline, and swapping one in."""

from __future__ import annotations

from typing import Any

import diffusers

from hotblocks.errors import HotblocksError
from hotblocks.loading.prediction import can_rescale

_DIFFUSION = {
    "ddim": "DDIMScheduler",
    "ddpm": "DDPMScheduler",
    "deis": "DEISMultistepScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-a": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "pndm": "PNDMScheduler",
    "unipc": "UniPCMultistepScheduler",
}
_FLOW = {"dpm++": _DIFFUSION["dpm++"], "euler": "FlowMatchEulerDiscreteScheduler", "unipc": _DIFFUSION["unipc"]}


def set_scheduler(pipe: Any, asked: str) -> None:
    """Swap in a scheduler by its short name or its class's, keeping the model's noise schedule."""
    current = getattr(pipe, "scheduler", None)
    if current is None:
        raise HotblocksError(f"{type(pipe).__name__} has no single scheduler to replace. Leave --scheduler out.")
    choices = _sound_schedulers(pipe)
    spelled = asked.strip().lower().replace("_", "-")
    chosen = next((cls for name, cls in choices.items() if spelled in (name, cls.lower())), None)
    if chosen is None:
        raise HotblocksError(
            f"The scheduler cannot be {asked!r} for this {type(pipe).__name__}. Those that work: {', '.join(choices)}."
        )
    if chosen == type(current).__name__:
        return
    if chosen == _FLOW["euler"]:
        # The multistep solvers have another name for the shift, so from_config would drop it.
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
            num_train_timesteps=current.config.num_train_timesteps, shift=current.config.flow_shift
        )
    else:
        # DDIM and DDPM clip to the range of pixels unless told otherwise, which ruins latents.
        clips = {"clip_sample": False} if hasattr(pipe, "vae") and "clip_sample" not in current.config else {}
        pipe.scheduler = getattr(diffusers, chosen).from_config({**current.config, **clips})


def build_scheduler(config: dict[str, Any]) -> Any:
    return getattr(diffusers, config["_class_name"]).from_config(config)


def _sound_schedulers(pipe: Any) -> dict[str, str]:
    """The classes that suit the pipeline, by short name. Others mostly run without complaint, and make noise."""
    own, config = type(pipe.scheduler).__name__, pipe.scheduler.config
    predicts_noise = "beta_schedule" in config and not own.startswith("CogVideoX")
    choices: dict[str, str] = {}
    if config.get("use_flow_sigmas"):
        choices = _FLOW if own in _FLOW.values() and not config.get("use_dynamic_shifting") else {}
    elif predicts_noise and not str(config.get("variance_type")).startswith("learned"):
        if hasattr(pipe, "prepare_extra_step_kwargs"):
            # The mark of a loop written, like Stable Diffusion's, for any scheduler.
            choices = _DIFFUSION
        elif isinstance(pipe, diffusers.DDPMPipeline):
            # Its loop never scales the noise or the model's input, and always passes `step` a generator.
            choices = {name: _DIFFUSION[name] for name in ("ddim", "ddpm", "dpm++")}
    if config.get("rescale_betas_zero_snr"):
        choices = {name: cls for name, cls in choices.items() if can_rescale(getattr(diffusers, cls))}
    own_name = next((name for name, cls in (*_DIFFUSION.items(), *_FLOW.items()) if cls == own), own)
    return {**choices, own_name: own}
