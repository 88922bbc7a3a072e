"""A graph's answers against eager's, before its bundle is kept."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hotblocks.accuracy import matches_eager, relative_rmse
from hotblocks.bundles.arguments import Arguments, call, mapped, tensors
from hotblocks.bundles.identity import named_tensors
from hotblocks.errors import CannotCompileError
from hotblocks.model.components import main_weight


def checked_error(got: Mapping[str, Tensor], eager: Mapping[str, Tensor], model: nn.Module, sample: Arguments) -> float:
    """The largest relative error among the outputs, if they match eager's."""
    if [(n, t.shape, t.dtype) for n, t in got.items()] != [(n, t.shape, t.dtype) for n, t in eager.items()]:
        raise CannotCompileError("its graph returned other shapes or dtypes than the model itself")
    if not all(tensor.isfinite().all() for tensor in eager.values()):
        raise CannotCompileError("the model itself returns NaNs or infinities, so nothing can be checked. Try fp32")
    error = max((relative_rmse(got[name], eager[name]) for name in eager if eager[name].any()), default=0.0)
    if not all(matches_eager(got[name], eager[name], eager[name]) for name in eager):
        exact = _more_exactly(model, sample)  # Rounding may yet explain it.
        if not all(matches_eager(got[name], eager[name], exact[name]) for name in eager):
            first = next(iter(tensors(sample).values()))
            raise CannotCompileError(
                f"its graph differs from eager by {error:.1e} at the shape {list(first.shape)}, "
                "which is more than rounding explains"
            )
    return error


def _more_exactly(model: nn.Module, sample: Arguments) -> dict[str, Tensor]:
    own = main_weight({"": model}).dtype
    wider = torch.float32 if own.itemsize < 4 else torch.float64
    weights = {id(weight) for weight in named_tensors(model).values() if weight.is_floating_point()}

    class Widening(TorchFunctionMode):
        """A weight at a time, since a wider copy of the model might not fit."""

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            args, kwargs = mapped(lambda _, leaf: leaf.to(wider) if id(leaf) in weights else leaf, (args, kwargs or {}))
            return func(*args, **kwargs)

    def widen(_: str, leaf: Any) -> Any:
        return leaf.to(wider) if isinstance(leaf, Tensor) and leaf.dtype == own else leaf

    try:
        with Widening():
            return tensors(call(model, mapped(widen, sample)))
    except RuntimeError as error:
        raise CannotCompileError(f"its graph differs from eager, and the model does not run in {wider}") from error
