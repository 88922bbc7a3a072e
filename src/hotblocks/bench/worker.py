"""The process in which one peer runs. It does one thing when asked, and is idle otherwise."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from hotblocks.bench.processes import listen, wait_until_idle
from hotblocks.errors import HotblocksError, first_line


def main(peer: str, scratch: Path) -> None:
    # Libraries and compilers print, so answers get a descriptor of their own and the rest goes to the log.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    commands = listen(scratch)
    from hotblocks.bench.trial import Trial  # takes seconds, in which the parent must already be watched

    trial = Trial(peer, scratch)
    for command in commands:
        try:
            answer = getattr(trial, command)()
        except Exception as error:
            answer = {"error": str(error) if isinstance(error, HotblocksError) else first_line(error)}
        wait_until_idle(helpers=command != "step")
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
