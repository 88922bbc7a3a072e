"""A training step on a real denoiser, and comparing two of them."""

import copy
import functools

import peft
import tiny_pipelines
import torch
from toy_models import assert_matches

from hotblocks.accuracy import relative_rmse
from hotblocks.bench.step import Step


@functools.cache
def _recorded(name):
    pipe = tiny_pipelines.build(name)
    model = getattr(pipe, "unet", None) or pipe.transformer
    calls = []
    hook = model.register_forward_pre_hook(lambda _, *call: calls.append(Step(*call)), with_kwargs=True)
    pipe(**tiny_pipelines.call_kwargs(name, num_inference_steps=1))
    hook.remove()
    return model, calls[0]


def denoiser(name):
    return copy.deepcopy(_recorded(name)[0]).train()


def with_lora(model, dropout=0.0):
    torch.manual_seed(0)
    layers = ["to_q", "to_v", "conv1"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=layers, lora_dropout=dropout, init_lora_weights=False))
    return model.train()


def loss_of(model, name, seed=0):
    """A sum, so that gradients are large beside the absolute tolerance of "matches eager"."""
    torch.manual_seed(seed)
    step = _recorded(name)[1].map(lambda t: t + torch.randn_like(t) if t.is_floating_point() and t.ndim > 2 else t)
    step = step.map(lambda tensor: tensor.to(next(model.parameters()).device))
    output = model(*step.args, **step.kwargs)[0].float()
    return (output - torch.randn(output.shape).to(output)).square().sum()


def gradients(model):
    """Whole, also where FSDP has sharded them. None counts as zero, which a compiled block gives in its place."""
    found = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            found[name.removeprefix("module.")] = getattr(gradient, "full_tensor", gradient.clone)()
    return found


def step(model, name, *, autocast=None, seed=0):
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, dtype=autocast, enabled=autocast is not None):
        loss = loss_of(model, name, seed)
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def assert_same_step(got, eager):
    assert got.keys() == eager.keys()
    flat = [torch.cat([each[name].flatten() for name in eager if name != "loss"]) for each in (got, eager)]
    assert relative_rmse(*flat) < 1e-4
    scale = flat[1].square().mean().sqrt()
    assert scale > 0
    for name in eager:
        assert_matches(got[name] / scale, eager[name] / scale)
