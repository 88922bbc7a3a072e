"""Runs a region whose call needs gradients."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch, survey
from hotblocks._torch import pytree
from hotblocks.compiler.block import Block
from hotblocks.compiler.call import Call
from hotblocks.errors import CannotCompileError
from hotblocks.runtime.captures import Captures, foreign_mode
from hotblocks.runtime.forwards import StandIn, own_forward, put_innermost, stand_in_of
from hotblocks.runtime.session import Session

NO_TRAINING_IN_A_BUDGET = (
    "`memory` cannot be used for training: the backward pass needs each block's weights after their memory has been "
    "reused, and no budget counts gradients. Leave `memory` out, or call .eval() and use torch.no_grad()."
)
EAGER_UNDER_A_MODE = (
    "Blocks train eager while another tool intercepts each operation, as selective checkpointing does. Checkpoint "
    "whole blocks instead."
)
_MOST_VARIANTS = 8  # of one block's attributes
_BACKWARD_HOOKS = [name for name in _torch.MODULE_BOOKKEEPING if "backward" in name and name.endswith("hooks")]
_IN_CUT_REGION = contextvars.ContextVar("in_cut_region", default=False)


def needs_gradients(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not torch.is_grad_enabled():
        return False
    tables = (table for layer in module.modules() for table in (*_torch.tensor_tables(layer), vars(layer)))
    values = itertools.chain(pytree.tree_leaves((args, kwargs)), (value for t in tables for value in t.values()))
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


class Trainer:
    """Calls one block with a backward pass of its own, so that DDP gets its gradients as soon as they exist.

    Eager and compiled code save different tensors, and a checkpoint makes each call twice. So a call that has run one
    way must run that way again, whatever came between.
    """

    def __init__(self, module: nn.Module, name: str, session: Session) -> None:
        self._module, self._name, self._session = module, name, session
        self._block: Block | None = None
        self._backward_hooks: list[tuple[str, dict[int, Any]]] = []
        self._variants: set[str] = set()
        self._too_many_variants = ""
        self._captures = Captures(name, True, session.captures)
        self._first_shapes: Any = None
        shapes = session.options.shapes
        self._always_symbolic = shapes == "dynamic"
        self._may_be_symbolic = shapes == "auto" and not survey.is_convolutional(module)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self._session
        if session.options.cuda_graphs or session.options.mode != session.compile_mode:
            session.notify("No CUDA graphs while gradients are on: they would keep every activation's memory.")
        try:
            block, call = self._current_block(), Call(args, kwargs)
            # Most training has one size, so that gets code of its own. Recomputing a checkpoint must choose alike.
            self._first_shapes = self._first_shapes or call.shapes
            symbolic = self._always_symbolic or (self._may_be_symbolic and call.shapes != self._first_shapes)
            backend = "eager" if session.options.backend == "eager" else "inductor"
            if session.options.backend not in ("auto", backend):
                session.notify(f"The {session.options.backend} back end has no backward pass, so inductor trains.")
            # torch.compile's guards miss some changes to foreign code, so a capture's guards choose its function.
            kind: Hashable = block.key, block.code.digest
            if foreign := block.foreign or foreign_mode():
                kind = capture = self._captures.find(block, foreign, args, kwargs)
                capture.check_can_train()
            return session.training.run(
                self._name, block, kind, call, symbolic=symbolic, backend=backend, mode=session.compile_mode
            )
        except CannotCompileError as error:
            failure = error
        return session.run_eager(self._name, self._module, failure, args, kwargs)

    def _current_block(self) -> Block:
        """Dynamo has guards of its own, but they overlook a hook that is added later."""
        block = self._block
        if block is None or block.current_weights() is None:
            block = self._take_snapshot()
        if block.obstacle:
            raise CannotCompileError(block.obstacle)
        for path, hooks in self._backward_hooks:
            if hooks:
                raise CannotCompileError(f"a backward hook on {path} has to run. Remove it, or hook the block itself")
        if not block.foreign and block.key not in self._variants:
            raise CannotCompileError(self._too_many_variants)
        return block

    def _take_snapshot(self) -> Block:
        old, block = self._block, Block(self._module, {})
        layers = [(path, layer) for path, layer in self._module.named_modules() if path]
        self._backward_hooks = [(path, vars(layer)[name]) for path, layer in layers for name in _BACKWARD_HOOKS]
        if len(self._variants) < _MOST_VARIANTS:
            self._variants.add(block.key)
        elif old and block.key not in self._variants and not self._too_many_variants:
            changed = (
                f"attribute {name}" for name, text in block.attributes.items() if old.attributes.get(name) != text
            )
            self._too_many_variants = (
                f"its {next(changed, 'structure')} keeps changing, and each value needs a graph. Make it a tensor"
            )
        self._block = block
        return block


class CutTrainer:
    """Trains a region that is otherwise one graph, such as a UNet, by its resnet and attention blocks."""

    def __init__(self, module: nn.Module, name: str, session: Session) -> None:
        self._module = module
        blocks = survey.streamed_regions(module)
        for block in blocks:
            if not isinstance(stand_in_of(block.module), _Piece):  # as it is in a copy of a model
                piece = _Piece(block.module, f"{name}.{block.path}", session)
                if not put_innermost(piece):
                    session.fall_back_for_replaced_forward(piece.name, block.module)
        session.note_share(f"{name} in training", module, blocks)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = _IN_CUT_REGION.set(True)
        try:
            return own_forward(self._module)(*args, **kwargs)
        finally:
            _IN_CUT_REGION.reset(token)


class _Piece(StandIn):
    """It stays in place, since a checkpoint calls it again in the backward pass, perhaps after a call for inference."""

    acts_only_in_training = True

    def __init__(self, module: nn.Module, name: str, session: Session) -> None:
        self.module, self.name, self._session = module, name, session

    @functools.cached_property
    def _trainer(self) -> Trainer:
        return Trainer(self.module, self.name, self._session)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Piece, (self.module, self.name, self._session)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        if _torch.is_being_traced():
            if _IN_CUT_REGION.get():
                self._session.notify(EAGER_UNDER_A_MODE)
        elif _IN_CUT_REGION.get() or needs_gradients(self.module, args, kwargs):
            return self._trainer(args, kwargs)
        return own_forward(self.module)(*args, **kwargs)


def trainer_for(module: nn.Module, name: str, session: Session) -> Trainer | CutTrainer:
    is_cut = survey.is_convolutional(module) and any(
        piece.is_block and piece.path for piece in survey.find_pieces(module)
    )
    return (CutTrainer if is_cut else Trainer)(module, name, session)
