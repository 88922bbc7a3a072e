"""Each output against eager's, with a reference of higher precision where the rule needs one."""

from __future__ import annotations

import torch

from hotblocks.bench.accuracy import matches_eager, relative_rmse
from hotblocks.bench.capacity import release_memory
from hotblocks.bench.crew import Say
from hotblocks.bench.peers import BASELINE
from hotblocks.bench.reference import reference_output
from hotblocks.bench.results import Samples
from hotblocks.bench.subject import Subject
from hotblocks.errors import first_line


def judge(subject: Subject, outputs: dict[str, torch.Tensor], samples: dict[str, Samples], say: Say) -> None:
    if (eager := outputs.get(BASELINE)) is None:
        return

    def reference_in(dtype: torch.dtype) -> torch.Tensor | None:
        say(f"Computing the reference in {str(dtype).removeprefix('torch.')}")
        release_memory(subject.case.device)
        try:
            return reference_output(subject.build(), subject.step, dtype)
        except (MemoryError, RuntimeError, TypeError) as error:
            # The timings are too dear to lose over it.
            samples[BASELINE].note = f"outputs are compared with eager's, as the reference failed ({first_line(error)})"
            return None

    is_reference = subject.case.dtype == "float64" or (subject.case.device, subject.case.dtype) == ("cpu", "float32")
    reference = eager if is_reference else reference_in(torch.float32)
    for_verdict = eager if reference is None else reference
    # The rule wants float64 for a float32 model. What passes against eager itself passes against any reference, so
    # that slow run is made only when it could change a verdict.
    if subject.case.dtype == "float32":
        undecided = not all(matches_eager(output, eager, eager) for output in outputs.values())
        precise = reference_in(torch.float64) if undecided else None
        for_verdict = eager if precise is None else precise
    for name, output in outputs.items():
        samples[name].matches_eager = matches_eager(output, eager, for_verdict)
        if reference is not None and output.shape == reference.shape:
            samples[name].error = relative_rmse(output, reference)
