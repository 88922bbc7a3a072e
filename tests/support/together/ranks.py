"""The parallel cells, all in one start of two ranks."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from rank_launch import torchrun

from hotblocks.parallel.ranks import join
from together.cells import BY_NAME
from together.check import Outcome, check


def check_on_two_ranks(cells, folder, device="cpu", backend="eager"):
    """Each cell's outcome."""
    status, _, err = torchrun("-m", __name__, folder, device, backend, *cells, seconds=3600)
    ended = Outcome([f"the ranks ended with status {status}: {err[-3000:]}"])
    files = {cell: folder / f"{cell}.json" for cell in cells}
    return {cell: Outcome(**json.loads(file.read_text())) if file.exists() else ended for cell, file in files.items()}


def check_as_a_rank(cell, folder, device="cpu", backend="eager"):
    """The outcome on all ranks together."""
    outcomes = [Outcome(**each) for each in join().share(asdict(check(cell, folder, device, backend)))]
    problems = [f"rank {rank}: {problem}" for rank, outcome in enumerate(outcomes) for problem in outcome.problems]
    return Outcome(problems, outcomes[0].refusal)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("device")
    parser.add_argument("backend")
    parser.add_argument("names", nargs="+")
    given = parser.parse_args()
    for name in given.names:
        outcome = check_as_a_rank(BY_NAME[name], given.folder / name, given.device, given.backend)
        if join().rank == 0:
            (given.folder / f"{name}.json").write_text(json.dumps(asdict(outcome)))
