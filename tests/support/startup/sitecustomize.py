"""Spares the garbage collector's work in every Python process that a test starts. See conftest.py."""

import atexit
import gc
import sys

# Importing torch and tracing make millions of objects that stay, and by default they are searched again and again.
gc.set_threshold(50_000, 20, 100)


@atexit.register
def spare_the_last_collections():
    """Python's exit would search them all several times more. But Triton, from 3.9, prints each one left as a leak."""
    triton = getattr(sys.modules.get("triton"), "__version__", "0")
    if [int(part) for part in triton.split(".")[:2]] < [3, 9]:
        gc.freeze()
    else:
        gc.unfreeze()
