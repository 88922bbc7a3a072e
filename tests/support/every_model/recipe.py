"""How to build one tiny model, and how to call it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import diffusers
import torch

BLOCKS = 3  # of each kind
WIDTH = 32
TEXT = 24  # the width of a prompt's embeddings
POOLED = 20
CHANNELS = 4
AXES = (4, 6, 6)  # a head's share for each rotary axis

# What a constructor gets for each of these that it takes, unless the recipe says otherwise.
_TINY = {
    **dict.fromkeys(["num_layers", "num_single_layers", "num_refiner_layers", "num_hidden_layers"], BLOCKS),
    **dict.fromkeys(["n_layers", "n_refiner_layers"], BLOCKS),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_heads", "n_kv_heads", "num_cross_attention_heads"], 2),
    **dict.fromkeys(["attention_head_dim", "cross_attention_head_dim", "head_dim"], 16),
    **dict.fromkeys(["hidden_size", "dim", "cross_attention_dim", "caption_projection_dim"], WIDTH),
    **dict.fromkeys(["time_embed_dim", "freq_dim"], WIDTH),
    **dict.fromkeys(["ffn_dim", "intermediate_size"], 2 * WIDTH),
    **dict.fromkeys(["joint_attention_dim", "text_embed_dim", "text_dim", "caption_channels", "cap_feat_dim"], TEXT),
    **dict.fromkeys(["axes_dims_rope", "rope_axes_dim", "axes_dims", "axes_dim_rope"], AXES),
    **dict.fromkeys(["in_channels", "out_channels"], CHANNELS),
    "pooled_projection_dim": POOLED,
}


@dataclass(frozen=True)
class Shape:
    """The sizes of one call: those of the latents, and the length of the prompt."""

    height: int
    width: int
    frames: int
    prompt: int

    @property
    def patches(self):
        return (self.height // 2) * (self.width // 2)


# The first is square, as most first pictures are, so that sizes which are equal by chance show.
SHAPES = (Shape(8, 8, frames=3, prompt=7), Shape(12, 20, frames=5, prompt=11))


@dataclass(frozen=True)
class Recipe:
    name: str
    class_name: str
    inputs: Callable[[Shape], dict]
    config: dict = field(default_factory=dict)
    construct: Callable | None = None  # from the class, for a model that is made of other models
    shapes: tuple[Shape, Shape] = SHAPES
    remark: str = ""
    call: Callable = lambda model, keywords: model(**keywords)  # another for a model that is called in several passes

    def build(self):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            if self.construct:
                model = self.construct(model_class(self.class_name))
            else:
                model = tiny(self.class_name, **self.config)
            _randomise(model)
        return model.eval()

    def call_keywords(self, shape):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return {**self.inputs(shape), "return_dict": False} if self._takes_return_dict() else self.inputs(shape)

    def _takes_return_dict(self):
        return "return_dict" in inspect.signature(model_class(self.class_name).forward).parameters


def denoiser_classes():
    """The name of each transformer, UNet and ControlNet that the installed diffusers exports."""
    folders = ("transformers.", "unets.", "controlnets.")
    exported = diffusers.models._import_structure
    return sorted(name for module, names in exported.items() if module.startswith(folders) for name in names)


def model_class(name):
    return getattr(diffusers.models, name)


def tiny(class_name, **config):
    cls = model_class(class_name)
    taken = inspect.signature(cls.__init__).parameters
    return cls(**{key: value for key, value in _TINY.items() if key in taken} | config)


def _randomise(model):
    """All of it, since gates and ControlNets' outputs start at zero, which would hide whatever the blocks compute."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.normal_(mean=float(name.endswith("weight")), std=0.1)


def image(shape, batch=2, channels=CHANNELS):
    return torch.randn(batch, channels, shape.height, shape.width)


def video(shape, batch=1, channels=CHANNELS):
    return torch.randn(batch, channels, shape.frames, shape.height, shape.width)


def prompt(shape, batch=2, width=TEXT):
    return torch.randn(batch, shape.prompt, width)


def mask(shape, batch=2, dtype=torch.int64):
    """Each prompt has padding, and no two have the same amount."""
    return (torch.arange(shape.prompt) < shape.prompt - 1 - torch.arange(batch)[:, None]).to(dtype)


def timestep(batch=2, value=500.0):
    """One number, expanded to the batch with no copy, as pipelines do. An int gives an integer tensor."""
    return torch.tensor(value).expand(batch)


def grid(*sizes):
    """The coordinates of each token."""
    return torch.cartesian_prod(*map(torch.arange, sizes))
