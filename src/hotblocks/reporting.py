"""Gathers the report of a pipeline or module from its components."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import nn

from hotblocks import quantize, survey
from hotblocks.dtypes import dtype_name
from hotblocks.plan import Plan
from hotblocks.runtime import step_cache
from hotblocks.runtime.budget import held_bytes
from hotblocks.runtime.install import session_of
from hotblocks.runtime.report import EagerRecord, Report
from hotblocks.survey import components_of
from hotblocks.wiring import pagers_of


def report(model: Any) -> Report:
    """What this process compiled or loaded for a pipeline or module, what runs eager, and why."""
    components = components_of(model)
    sessions = [session for component in components.values() if (session := session_of(component))]
    graphs = [record for session in sessions for record in session.graph_records()]
    eager = [record for session in sessions for record in session.eager_records()]
    for name, component in components.items():
        if reason := _why_left_eager(component, in_pipeline=not isinstance(model, nn.Module)):
            eager.append(EagerRecord(name, reason, by_design=True))
    cuda_graphs: Counter[str] = Counter()
    for session in sessions:
        cuda_graphs.update(session.cuda_graphs.statistics())
    built = [graph.seconds for graph in graphs if graph.source == "compiled"]
    loaded = [graph.seconds for graph in graphs if graph.source == "store"]
    weight = survey.main_weight(components)
    pagers, plan = pagers_of(components), plan_of(model)
    notes = [note for source in (*sessions, *pagers) for note in list(source.notes)]  # type: ignore[attr-defined]
    held = held_bytes(components, weight.device)
    notes += filter(None, (pager.outgrown() for pager in pagers))
    notes += filter(None, (quantize.describe(name, component) for name, component in components.items()))
    return Report(
        device=str(weight.device),
        dtype=dtype_name(quantize.compute_dtype(components)),
        compiles=len(built),
        cache_hits=len(loaded),
        compile_seconds=float(sum(built)),
        load_seconds=float(sum(loaded)),
        graphs=graphs,
        eager=eager,
        not_called=[name for session in sessions for name in session.not_called],
        cuda_graphs=dict(cuda_graphs),
        notes=list(dict.fromkeys(notes)),
        peak_weight_bytes=max(held, sum(pager.peak_bytes for pager in pagers)),
        bytes_moved_per_step=sum(pager.bytes_moved_per_step() for pager in pagers),
        weight_wait_seconds=float(sum(pager.seconds_waited() for pager in pagers)),
        plan=plan.to_dict() if plan else None,
        step_cache={name: record for name, each in components.items() if (record := step_cache.record_of(each))},
    )


def plan_of(model: Any) -> Plan | None:
    return next((pager.plan for pager in pagers_of(components_of(model))), None)


def _why_left_eager(component: nn.Module, *, in_pipeline: bool) -> str | None:
    session = session_of(component)
    if session and session.options.compile:
        return None
    if session is None:
        return "it has not been optimised. Call hotblocks.optimize"
    return survey.why_eager(component, in_pipeline=in_pipeline) or "compiling was turned off"
