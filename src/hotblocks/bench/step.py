"""One call of a denoiser: its arguments, and its output in a form that can be compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import recursively_apply

Output = torch.Tensor | dict[str, torch.Tensor]  # a step's result, or in training its loss and gradients by name


@dataclass(frozen=True)
class Step:
    """The arguments of one call of a denoiser."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: Callable[..., Any]) -> Any:
        with torch.no_grad():
            return model(*self.args, **self.kwargs)

    def run_on_meta(self, model: torch.nn.Module) -> None:
        """Run the step on shapes alone, which takes no memory and leaves the model as it is."""

        def hollow(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to("meta", torch.float32 if tensor.is_floating_point() else tensor.dtype)

        tensors = {name: hollow(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        self.map(hollow).run(lambda *args, **kwargs: torch.func.functional_call(model, tensors, args, kwargs))

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Step:
        return Step(*recursively_apply(change, (self.args, self.kwargs)))


def flatten(output: Any) -> torch.Tensor:
    """Every tensor of a model's output, copied into one vector on the CPU."""
    return as_vector(output).cpu()


def as_vector(output: Any) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors_of(output)])


def tensors_of(output: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    recursively_apply(tensors.append, output.to_tuple() if hasattr(output, "to_tuple") else output)
    return tensors
