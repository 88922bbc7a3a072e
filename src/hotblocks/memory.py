"""Recognising that memory ran out."""

import re

# torch's CPU and MPS allocators raise a plain RuntimeError, so only the text tells.
_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|not enough memory", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    )
