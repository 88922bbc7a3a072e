"""Where one step's time goes, by torch.profiler."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.profiler import ProfilerActivity, profile

OTHER, REST = "other_operators", "rest"
_KINDS = {
    "convolutions": r"conv(?!ert)",
    "matrix_products": r"(?<![a-z])(linear|matmul|einsum|(add|badd)?b?mm)(?![a-z])",
    "attention": r"attention|attn",
    "normalisation": r"_norm",
}
KINDS = (*_KINDS, OTHER, REST)
_OPERATOR = re.compile(r"\w+::\w+")
_TOP = 8


def profile_step(step: Callable[[], float], device_type: str) -> dict[str, Any]:
    """Profile one call of `step`, which returns its own time. An operator's time includes all that it calls."""
    on_gpu = device_type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu], acc_events=True) as profiler:
        whole = step()
    seconds: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for event in filter(_is_outermost_operator, profiler.events() or ()):
        name = re.sub(r"^hotblocks_\w+::", "hotblocks::", event.name)
        seconds[name] = seconds.get(name, 0.0) + (event.device_time_total if on_gpu else event.cpu_time_total) / 1e6
        calls[name] += 1
    kinds = {kind: sum((time for name, time in seconds.items() if kind_of(name) == kind), 0.0) for kind in KINDS}
    kinds[REST] = max(0.0, whole - sum(seconds.values()))
    top = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_TOP]
    operators = [{"name": name, "seconds": seconds[name], "calls": calls[name]} for name in top]
    return {"seconds": whole, "kinds": kinds, "operators": operators}


def kind_of(operator: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, operator)), OTHER)


def _is_outermost_operator(event: Any) -> bool:
    caller = event.cpu_parent
    while caller is not None and not _OPERATOR.fullmatch(caller.name):
        caller = caller.cpu_parent
    return caller is None and _OPERATOR.fullmatch(event.name) is not None
