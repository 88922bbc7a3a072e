"""Random sequences of all that people do to a pipeline, done to an optimised one and an eager one."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from loras import ATTENTION, denoiser_name, make_lora, scaled
from marks import slow
from tiny_pipelines import OTHER_SIZE, build, call_kwargs, pixels
from toy_models import assert_matches

import hotblocks

IMAGE_WIDTH = 16


class Louder:
    def __call__(self, attn, hidden_states, *args, **kwargs):
        return super().__call__(attn, 1.5 * hidden_states, *args, **kwargs)


class LouderUNetProcessor(Louder, AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


class LouderFluxProcessor(Louder, FluxAttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


class User:
    """Each method is one thing that people do. It returns False where diffusers itself does not allow that now."""

    def __init__(self, name, config):
        self.name, self.pipe = name, build(name, **config)
        self.model = getattr(self.pipe, denoiser_name(self.pipe))
        self.adapters, self.call, self.hook = [], {}, None
        self.is_fused = self.is_merged = self.has_ip_adapter = self.has_freeu = False

    def load_lora(self, dice):
        if self.is_fused or self.is_merged or len(self.adapters) == 2:
            return False
        layers = dice.choice([ATTENTION, r"\.to_v$", r"0\.attn1?\.to_v$"])
        lora = make_lora(self.pipe, layers, rank=dice.choice([2, 16]), seed=dice.randrange(99))
        self.adapters.append(f"lora{dice.randrange(10**9)}")
        self.pipe.load_lora_weights(lora, adapter_name=self.adapters[-1])

    def set_adapters(self, dice):
        if not self.adapters or self.is_merged:
            return False
        self.pipe.set_adapters(self.adapters, [dice.uniform(0.2, 0.8) for _ in self.adapters])

    def scale_the_call(self, dice):
        self.call |= scaled(self.name, dice.uniform(0.2, 1.5))
        return bool(self.adapters)

    def fuse_lora(self, dice):
        if not self.adapters:
            return False
        self.pipe.unfuse_lora() if self.is_merged else self.pipe.fuse_lora()
        self.is_merged = not self.is_merged

    def unload_lora(self, dice):
        if not self.adapters:
            return False
        self.pipe.unload_lora_weights()
        self.adapters, self.is_merged = [], False

    def set_processor(self, dice):
        if self.is_fused or self.has_ip_adapter:
            return False
        kinds = {"sd": [AttnProcessor, LouderUNetProcessor], "flux": [FluxAttnProcessor, LouderFluxProcessor]}
        self.model.set_attn_processor(dice.choice(kinds[self.name])())

    def fuse_projections(self, dice):
        if self.adapters or self.has_ip_adapter:
            return False
        self.model.unfuse_qkv_projections() if self.is_fused else self.model.fuse_qkv_projections()
        self.is_fused = not self.is_fused

    def ip_adapter(self, dice):
        if self.name != "sd" or self.is_fused:
            return False
        if not self.has_ip_adapter:
            self.model._load_ip_adapter_weights([self._ip_adapter_weights()])
            self.call["ip_adapter_image_embeds"] = [torch.linspace(-1, 1, 2 * IMAGE_WIDTH).reshape(2, 1, -1)]
            self.has_ip_adapter = True
        self.pipe.set_ip_adapter_scale(dice.choice([0.4, 0.9]))

    def freeu(self, dice):
        if self.name != "sd":
            return False
        self.pipe.disable_freeu() if self.has_freeu else self.pipe.enable_freeu(0.9, 0.2, 1.3, 1.4)
        self.has_freeu = not self.has_freeu

    def load_state_dict(self, dice):
        state = {key: value * dice.uniform(0.9, 1.1) for key, value in sorted(self.model.state_dict().items())}
        self.model.load_state_dict(state, assign=dice.random() < 0.5)

    def cast(self, dice):
        self.model.to(torch.bfloat16).to(torch.float32)

    def channels_last(self, dice):
        self.model.to(memory_format=torch.channels_last)
        return self.name == "sd"

    def hook_inside_a_block(self, dice):
        if self.hook:
            self.hook = self.hook.remove()
        else:
            layer = next(layer for path, layer in self.model.named_modules() if path.endswith("0.ff"))
            self.hook = layer.register_forward_hook(lambda _, inputs, output: -2 * output)

    def other_size(self, dice):
        self.call |= dict(zip(("height", "width"), dice.choice([(32, 32), OTHER_SIZE[self.name]]), strict=True))

    def draw(self):
        call = {key: dict(value) if isinstance(value, dict) else value for key, value in self.call.items()}
        return pixels(self.pipe(**call_kwargs(self.name, num_inference_steps=1, **call)))

    def _ip_adapter_weights(self):
        generator, width = torch.Generator().manual_seed(0), self.model.config.cross_attention_dim
        shapes = {"proj.weight": (4 * width, IMAGE_WIDTH), "proj.bias": (4 * width,)}
        shapes |= {"norm.weight": (width,), "norm.bias": (width,)}
        crossing = [key.removesuffix(".processor") for key in self.model.attn_processors if "attn2" in key]
        layers = {
            f"{2 * index + 1}.to_{part}_ip.weight": (self.model.get_submodule(path).inner_dim, width)
            for index, path in enumerate(crossing)
            for part in "kv"
        }
        return {
            group: {key: 0.3 * torch.randn(shape, generator=generator) for key, shape in found.items()}
            for group, found in (("image_proj", shapes), ("ip_adapter", layers))
        }


ACTIONS = sorted(name for name in vars(User) if name[0] != "_" and name != "draw")


@pytest.mark.parametrize(
    ("name", "config", "streamed", "seed"),
    [
        ("flux", {"num_single_layers": 0}, True, 1),  # Most changes cost a graph for each kind of block.
        slow("flux", {}, False, 0),
        slow("flux", {}, True, 1),
        slow("sd", {}, False, 2),
        slow("sd", {}, True, 3),
    ],
)
def test_any_sequence_of_changes_takes_effect(name, config, streamed, seed):
    user, eager, dice = User(name, config), User(name, config), random.Random(seed)
    budget = int(0.9 * sum(weight.nbytes for weight in user.model.parameters())) if streamed else None
    hotblocks.optimize(user.pipe, backend="eager", memory=budget)
    # Every action comes up twice, in a random order, so that what one switches on is also switched off.
    done, pictures = [], [eager.draw()]
    with warnings.catch_warnings():
        warnings.simplefilter("error", hotblocks.HotblocksWarning)
        warnings.filterwarnings("ignore", ".*a forward hook on", hotblocks.HotblocksWarning)
        for action in dice.sample(ACTIONS * 2, 2 * len(ACTIONS)):
            roll = dice.random()
            if False in [getattr(each, action)(random.Random(roll)) for each in (user, eager)]:
                continue
            done.append(action)
            pictures.append(eager.draw())
            try:
                assert_matches(user.draw(), pictures[-1])
            except AssertionError as error:
                raise AssertionError(f"after {done}") from error
    changed = [not np.allclose(a, b, atol=1e-4, rtol=0) for a, b in itertools.pairwise(pictures) if a.shape == b.shape]
    assert sum(changed) >= 8, done
    assert budget is None or hotblocks.report(user.pipe).peak_weight_bytes <= budget
