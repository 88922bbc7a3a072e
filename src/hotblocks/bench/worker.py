"""The process in which one peer runs. It does one thing when asked, and is idle otherwise."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from hotblocks.bench.processes import CARETAKER, listen, wait_until_idle
from hotblocks.errors import HotblocksError, first_line


def main(peer: str, scratch: Path) -> None:
    # Libraries and compilers print, so answers get a descriptor of their own and the rest goes to the log.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    commands = listen(scratch)
    trial = None if peer == CARETAKER else _open_trial(peer, scratch)
    for command in commands:
        try:
            answer = getattr(trial, command)()
        except Exception as error:
            answer = {"error": str(error) if isinstance(error, HotblocksError) else first_line(error)}
        wait_until_idle(helpers=command != "step")
        print(json.dumps(answer), file=answers, flush=True)


def _open_trial(peer: str, scratch: Path) -> object:
    # These imports take seconds, in which the parent must already be watched.
    import torch

    from hotblocks.bench.budget.subject import BudgetSubject
    from hotblocks.bench.budget.trial import BudgetTrial
    from hotblocks.bench.trial import SUBJECT_FILE, BenchTrial

    subject = torch.load(scratch / SUBJECT_FILE, weights_only=False)  # a pickle, but the parent's, in a private folder
    return (
        BudgetTrial(peer, scratch, subject)
        if isinstance(subject, BudgetSubject)
        else BenchTrial(peer, scratch, subject)
    )


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
