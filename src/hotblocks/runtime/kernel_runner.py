"""A runner for blocks whose attention back end is one of torch's own kernels, such as `_native_cudnn`.

diffusers selects those with `sdpa_kernel`, of which an exported graph keeps no trace. So it is entered round the whole
block, and holds while the graph is built and while it runs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

from hotblocks import attention
from hotblocks.runtime.runner import Runner


def runner_kind_for(block: nn.Module) -> type[Runner]:
    return Runner if attention.torch_kernel_of(block) is None else KernelRunner


class KernelRunner(Runner):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Read at each call, since the user may choose again.
        if torch.compiler.is_dynamo_compiling() or (kernel := attention.torch_kernel_of(self.module)) is None:
            return super().__call__(*args, **kwargs)
        with sdpa_kernel(kernel):
            return super().__call__(*args, **kwargs)
