"""The `attention` option: which of diffusers' attention back ends a denoiser uses.

A back end is an attribute of each processor. A processor that has none follows a global one, which is left alone here.
So the attribute is written directly: `set_attention_backend` has no undo, and in some releases sets the global too.
A graph's key covers both, as it does all attributes and globals that a block's code reads.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend

from hotblocks.dtypes import dtype_name
from hotblocks.errors import HotblocksError, first_line
from hotblocks.model.components import main_weight

AUTO = "auto"
_SETTING, _UNDO = "_attention_backend", "_hotblocks_attention"
_ON_ANY_DEVICE = ("native", "_native_math", "_native_flash", "flex")
_ON_OTHER_DEVICES = {"_native_npu": "npu", "_native_xla": "xla"}  # The rest are for CUDA.
_TORCH_KERNELS = {
    "_native_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_native_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "_native_flash": SDPBackend.FLASH_ATTENTION,
    "_native_math": SDPBackend.MATH,
}
_HALF_ONLY = re.compile("flash|sage|aiter|cudnn")


def check_kernel(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses a back end that cannot work here, as far as that can be told with no model and no download."""
    if name == AUTO:
        return
    needed = _ON_OTHER_DEVICES.get(name, "cuda")
    if name not in _ON_ANY_DEVICE and device.type != needed:
        raise HotblocksError(f"attention={name!r} needs a {needed} device, and this is {device}. Leave it out.")
    if device.type == "cuda" and _HALF_ONLY.search(name) and dtype.itemsize != 2:
        raise HotblocksError(
            f"attention={name!r} cannot compute in {dtype_name(dtype)}. Use bf16 or fp16 as the dtype."
        )
    try:
        _diffusers()._check_attention_backend_requirements(_diffusers().AttentionBackendName(name))
    except RuntimeError as error:
        raise HotblocksError(str(error)) from None  # diffusers says what to install


def check(denoisers: Mapping[str, nn.Module], name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses a back end that the denoisers' processors cannot take, or that fails on a small trial call."""
    if name == AUTO:
        return
    processors = [processor for model in denoisers.values() for processor in _processors(model)]
    if not any(hasattr(processor, _SETTING) for processor in processors):
        reason = f"{_kinds(processors)} calls its own kernel" if processors else "it has no attention of diffusers'"
        raise HotblocksError(f"{', '.join(denoisers)} cannot take attention={name!r}: {reason}. Leave it out.")
    backend, registry = _diffusers().AttentionBackendName(name), _diffusers()._AttentionBackendRegistry
    for processor in processors:
        if name not in getattr(processor, "_SUPPORTED_BACKENDS", [name]):
            raise HotblocksError(f"{type(processor).__name__} cannot take attention={name!r}. Leave it out.")
        # Our own context parallelism works with any, and sets this on the class.
        if vars(processor).get("_parallel_config") and not registry._is_context_parallel_available(backend):
            raise HotblocksError(f"diffusers' context parallelism cannot use attention={name!r}. Leave it out.")
    dtype = _computing_dtype(dtype)
    check_kernel(name, device, dtype)
    try:
        _diffusers()._maybe_download_kernel_for_backend(backend)
        tokens = torch.zeros(1, 128, 2, 64, device=device, dtype=dtype)
        _diffusers().dispatch_attention_fn(tokens, tokens, tokens, backend=backend)
    except Exception as error:  # Each kernel has its own limits, and its own way to refuse.
        raise HotblocksError(
            f"attention={name!r} does not run in {dtype_name(dtype)} on {device} ({first_line(error)}). "
            "Choose another, or leave it out."
        ) from error


def install(model: nn.Module, name: str) -> str | None:
    """Sets the back end on a model's processors, in place of an earlier choice. Returns a note for the report."""
    uninstall(model)
    processors = _processors(model)
    able = [processor for processor in processors if hasattr(processor, _SETTING)]
    if name == AUTO:
        return _as_it_is(able, main_weight({"": model})) if able else None
    backend = _diffusers().AttentionBackendName(name)
    vars(model)[_UNDO] = backend, [(each, _SETTING in vars(each), getattr(each, _SETTING)) for each in able]
    for processor in able:
        setattr(processor, _SETTING, backend)
    unable = [processor for processor in processors if not hasattr(processor, _SETTING)]
    exceptions = f", except in {_kinds(unable)}, which calls its own kernel" if unable else ""
    return f"attention is {name}{exceptions}." if processors else None


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        ours, changed = vars(module).pop(_UNDO, (None, ()))
        for processor, was_its_own, earlier in changed:
            if vars(processor).get(_SETTING) is not ours:
                continue  # The user has chosen again since.
            if was_its_own:
                setattr(processor, _SETTING, earlier)
            else:
                delattr(processor, _SETTING)


def torch_kernel_of(block: nn.Module) -> SDPBackend | None:
    """The kernel of torch's that all attention in this block is held to, if there is one."""
    processors = _processors(block)
    if not processors or not all(hasattr(processor, _SETTING) for processor in processors):
        return None
    name, *others = _backends_of(processors)
    return None if others else _TORCH_KERNELS.get(name)


def _backends_of(processors: list[Any]) -> list[str]:
    active, _ = _diffusers()._AttentionBackendRegistry.get_active_backend()
    backends = (getattr(processor, _SETTING) or active for processor in processors)
    return sorted({getattr(backend, "value", backend) for backend in backends})


def _as_it_is(processors: list[Any], weight: torch.Tensor) -> str | None:
    """The report's note on a model whose back end is left alone.

    That is the default, since torch then picks its fastest exact kernel for each call, and masks and gradients keep
    working. No back end that is set once for all calls is both as fast and as able.
    """
    names = _backends_of(processors)
    if names != ["native"]:
        return f"attention is {' and '.join(names)}, as it was set in diffusers."
    if weight.device.type != "cuda":
        return None
    try:
        choice = f"With no mask it picks {native_kernel(weight.device, _computing_dtype(weight.dtype))}"
    except RuntimeError as error:  # A note is no reason to refuse a model.
        choice = f"Which one could not be found out ({first_line(error)})"
    return f"attention is native, so torch picks a kernel for each call. {choice}."


def native_kernel(device: torch.device, dtype: torch.dtype) -> str:
    """The name of the kernel that torch picks. Its one public trace is the result's backward function."""
    with torch.inference_mode(False), torch.enable_grad():
        tokens = torch.zeros(1, 2, 128, 64, device=device, dtype=dtype, requires_grad=True)
        backward = type(nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).grad_fn).__name__
    kernels = {"Cudnn": "cuDNN's", "Flash": "FlashAttention", "Efficient": "the memory-efficient one"}
    return next((kernel for mark, kernel in kernels.items() if mark in backward), "plain matrix products")


def _computing_dtype(stored: torch.dtype) -> torch.dtype:
    """The dtype that attention runs in. Quantised weights are multiplied in half precision."""
    return stored if stored.is_floating_point and stored.itemsize > 1 else torch.bfloat16


def _processors(model: nn.Module) -> list[Any]:
    layers = (module for module in model.modules() if hasattr(type(module), "set_processor"))
    found = (getattr(layer, "processor", None) for layer in layers)
    return list({id(processor): processor for processor in found if processor is not None}.values())


def _kinds(processors: list[Any]) -> str:
    return " and ".join(sorted({type(processor).__name__ for processor in processors}))


def _diffusers() -> Any:
    from diffusers.models import attention_dispatch  # slow to import, and a plain module has no use for it

    return attention_dispatch
