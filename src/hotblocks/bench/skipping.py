"""`python -m hotblocks.bench.skipping flux`: the step cache against its peers, with the same steps skipped.

The weights are random, so this says nothing of quality. The latents jump at every third step and hardly move between,
so each cache, deciding for itself, computes one step in three.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from hotblocks import api
from hotblocks.accuracy import matches_eager, relative_rmse
from hotblocks.bench.case import Case
from hotblocks.bench.step import Step, flatten
from hotblocks.bench.timing import rotated, speedups
from hotblocks.bench.workloads import WORKLOADS
from hotblocks.errors import HotblocksError
from hotblocks.model.blocks import find_blocks
from hotblocks.setup.placement import choose_device

STEPS, INTERVAL, THRESHOLD = 6, 3, 0.3
Picture = Callable[[], AbstractContextManager[Any]]  # what a pipeline does round its steps


def ours(model: Any, compiled: bool, order: int = 0) -> Picture:
    settings = {"threshold": THRESHOLD, "warmup_steps": 1, "order": order}
    api.optimize(model, step_cache=settings, compile=compiled, strict=True)
    return nullcontext


def first_block_cache(model: Any, compiled: bool) -> Picture:
    from diffusers import FirstBlockCacheConfig

    model.enable_cache(FirstBlockCacheConfig(threshold=THRESHOLD))
    if compiled:
        model.compile_repeated_blocks()

    return lambda: model.cache_context("cond")  # Its state outlives the picture, and the first jump makes it compute.


def cache_dit(model: Any, compiled: bool) -> Picture:
    library = importlib.import_module("cache_dit")
    if compiled:
        model.compile_repeated_blocks()
    config = library.DBCacheConfig(
        Fn_compute_blocks=1,
        residual_diff_threshold=THRESHOLD,
        max_warmup_steps=1,
        num_inference_steps=STEPS,
        enable_separate_cfg=False,
    )
    library.enable_cache(model, cache_config=config)

    # Left to itself, it starts afresh one call late.
    return lambda: nullcontext(library.refresh_context(model, num_inference_steps=STEPS, verbose=False))


PEERS: dict[str, Callable[[Any, bool], Picture]] = {
    "hotblocks": ours,
    "hotblocks, extrapolating": lambda model, compiled: ours(model, compiled, order=1),
    "FirstBlockCache": first_block_cache,
    "cache-dit": cache_dit,
}


def steps_of(case: Case) -> list[Step]:
    """The steps of one picture, whose latents jump at every third step and hardly move between."""
    first, generator, steps = WORKLOADS[case.model].step(case), torch.Generator().manual_seed(1), []
    latents = first.kwargs["hidden_states"]
    for index in range(STEPS):
        noise = torch.randn(latents.shape, generator=generator).to(latents)
        latents = latents + 0.01 * noise if index % INTERVAL else noise
        timestep = first.kwargs["timestep"] - (index % INTERVAL) * 1e-4 - (index // INTERVAL) * 0.2
        steps.append(Step((), {**first.kwargs, "hidden_states": latents, "timestep": timestep}))
    return steps


def _draw(model: Any, picture: Picture, steps: list[Step]) -> Tensor:
    with picture():
        return flatten([step.run(model) for step in steps])


def _eager_counterpart(case: Case, peer: str, steps: list[Step]) -> tuple[Tensor, str]:
    """The peer's outputs without compiling, and a pattern with # for each step in which the last block ran."""
    model, marks = WORKLOADS[case.model].build(case), []
    last_block: Any = find_blocks(model)[-1].module
    picture = PEERS[peer](model, False)
    _draw(model, picture, steps)  # as in the timed rounds, which come after a first picture
    model.register_forward_pre_hook(lambda *_: marks.append("."))
    last_block.attn.register_forward_hook(lambda *_: marks.__setitem__(-1, "#"))
    return _draw(model, picture, steps), "".join(marks)


def compare(case: Case, peers: list[str], rounds: int, *, compiled: bool = True) -> list[dict[str, Any]]:
    """Time a picture under each peer, in turns, and check each against its own uncompiled output."""
    steps = steps_of(case)
    models = {peer: WORKLOADS[case.model].build(case) for peer in peers}
    drawers = {peer: partial(_draw, model, PEERS[peer](model, compiled), steps) for peer, model in models.items()}
    seconds: dict[str, list[float]] = {peer: [] for peer in peers}
    outputs = {peer: draw() for peer, draw in drawers.items()}
    for index in range(rounds):
        print(f"Round {index + 1} of {rounds}", file=sys.stderr, flush=True)
        for peer in rotated(peers, index):
            start = perf_counter()
            outputs[peer] = drawers[peer]()
            seconds[peer].append(perf_counter() - start)
    print("Comparing outputs", file=sys.stderr, flush=True)
    rows = []
    for peer in peers:
        eager, pattern = _eager_counterpart(case, peer, steps)
        ratios = speedups(seconds[peers[0]], seconds[peer])
        rows.append(
            {
                "peer": peer,
                "seconds": statistics.median(seconds[peer]),
                "ratio": (statistics.median(ratios), min(ratios), max(ratios)),
                "pattern": pattern,
                "error": relative_rmse(outputs[peer], eager),
                "matches": matches_eager(outputs[peer], eager, eager),
            }
        )
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hotblocks.bench.skipping", description=__doc__)
    parser.add_argument("model", choices=["flux", "qwen_image"])
    for name in ("layers", "model-width", "height", "width", "text-tokens"):
        parser.add_argument(f"--{name}", type=int, help="As for `hotblocks bench`.")
    parser.add_argument("--rounds", type=int, default=8, choices=range(1, 1001), metavar="ROUNDS")
    given = vars(parser.parse_args())
    rounds, peers = given.pop("rounds"), list(PEERS)
    if importlib.util.find_spec("cache_dit") is None:
        print("cache-dit is not installed, so it has no row.", file=sys.stderr)
        peers.remove("cache-dit")
    try:
        case = WORKLOADS[given["model"]].complete(Case(device=str(choose_device("auto")), dtype="float32", **given))
        rows = compare(case, peers, rounds)
    except HotblocksError as error:
        parser.error(str(error))
    print(f"{case.model}, random weights, float32 on {case.device}: {STEPS} steps, # where one is computed")
    for row in rows:
        ratio = "{:.2f}x our time ({:.2f} to {:.2f})".format(*row["ratio"])
        verdict = "matches eager" if row["matches"] else "DIFFERS from eager"
        print(
            f"{row['peer']:<26}{row['seconds']:>8.2f} s  {ratio}  {row['pattern']}  error {row['error']:.1e}  {verdict}"
        )
    return 0 if all(row["matches"] and row["pattern"] == rows[0]["pattern"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
