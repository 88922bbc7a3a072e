"""Run every cell of the matrix, and write the table in docs/together.md."""

import argparse
import tempfile
from pathlib import Path

from together import table
from together.cells import ALONE, ON_RANKS
from together.check import check
from together.ranks import check_on_two_ranks


def main():
    parser = argparse.ArgumentParser(prog="python -m together", description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--backend", default="eager", choices=["eager", "aoti", "inductor"])
    parser.add_argument("--page", type=Path, default=table.PAGE)
    given = parser.parse_args()
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        for cell, outcome in _outcomes(Path(folder), given.device, given.backend):
            outcomes[cell] = outcome
            print(f"{cell}: {'; '.join(outcome.problems) or outcome.refusal or 'matches'}", flush=True)
    table.write(given.page, outcomes, given.device, given.backend)
    failures = sum(bool(outcome.problems) for outcome in outcomes.values())
    print(f"{failures} of {len(outcomes)} cells fail. Wrote {given.page}.")
    return int(failures > 0)


def _outcomes(folder, device, backend):
    for cell in ALONE:
        yield cell, check(cell, folder / str(cell), device, backend)
    yield from check_on_two_ranks(ON_RANKS, folder, device, backend).items()


if __name__ == "__main__":
    raise SystemExit(main())
