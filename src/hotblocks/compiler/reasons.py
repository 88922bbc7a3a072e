"""A compiler's error as a cause and a fix, by the rules of `hotblocks explain`."""

from __future__ import annotations

from hotblocks.errors import first_line


def why_failed(error: BaseException) -> str:
    from hotblocks.failures.explaining import explain_error  # Only a failure should pay for reading the rules.

    if (finding := explain_error(error)) is None:
        return first_line(error)
    return f"{finding.short} ({finding.frame or first_line(error)})"
