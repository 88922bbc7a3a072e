"""`hotblocks.inspect`: record what is compiled in a `with` block, and write it out for a person to read."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotblocks.diagnose.page import draw_page
from hotblocks.diagnose.recorder import Recorder
from hotblocks.diagnose.recorder.folder import PAGE, REPORT, DumpFolder
from hotblocks.diagnose.recorder.records import Recording
from hotblocks.diagnose.recorder.sources import write_sources
from hotblocks.diagnose.recorder.summary import summarise


@dataclass
class Inspection:
    """The result of `inspect`. Once the `with` block has ended, `report` holds the same as report.json."""

    page: Path
    _recording: Recording = field(repr=False)
    report: dict[str, Any] = field(default_factory=dict, repr=False)


@contextmanager
def inspect(folder: str | os.PathLike[str]) -> Iterator[Inspection]:
    """Listen to torch.compile and hotblocks, and write dumps, index.html and report.json, even if the block raises."""
    dumps = DumpFolder(folder)
    program = " ".join([os.path.basename(sys.argv[0]), *sys.argv[1:]]) if sys.argv else ""
    recorder = Recorder(dumps)
    inspection = Inspection(dumps.path / PAGE, recorder.recording)
    crash = None
    try:
        yield inspection
    except (Exception, KeyboardInterrupt) as error:
        crash = error
        raise
    finally:
        if not recorder.is_forked:
            recorder.stop()
            inspection.report = _write(recorder.recording, dumps, program, crash)
        del crash  # Its traceback holds this frame, and with it the program's tensors.


def _write(recording: Recording, dumps: DumpFolder, program: str, crash: BaseException | None) -> dict[str, Any]:
    with recording.section("source"):
        write_sources(recording, dumps)
    report = summarise(recording, program, crash)
    dumps.write(REPORT, json.dumps(report, indent=1) + "\n")
    dumps.write(PAGE, draw_page(report, recording.compiles))
    return report
