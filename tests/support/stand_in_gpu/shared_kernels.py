"""A second cache for Triton, which all processes on the stand-in share.

Each row of a benchmark starts with empty caches, and most would build the same kernels. `make stand-in` turns it on.
"""

import os
from pathlib import Path

from triton.runtime.cache import RemoteCacheBackend


class SharedKernels(RemoteCacheBackend):
    def __init__(self, key):
        self._folder = Path(os.environ["STAND_IN_LIBRARY"]).parent / "shared-kernels" / key

    def get(self, filenames):
        return {name: (self._folder / name).read_bytes() for name in filenames if (self._folder / name).exists()}

    def put(self, filename, data):
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / f"partial-{os.getpid()}"
        partial.write_bytes(data)
        partial.replace(self._folder / filename)
