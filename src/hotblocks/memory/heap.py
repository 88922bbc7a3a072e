"""Memory that the process has freed and still holds."""

from __future__ import annotations

import ctypes
import platform


def give_back_freed_memory() -> None:
    """glibc keeps what lies below any live allocation, so converting a large model would leave gigabytes resident."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
