"""A worker's peak memory."""

from __future__ import annotations

import gc
from pathlib import Path

import psutil
import torch


class PeakMemory:
    """Measures a process's peak memory. Make it after the imports, `reset` after start-up, `read` after the steps."""

    def __init__(self, device: torch.device) -> None:
        self._backend = torch.get_device_module(device)
        self._imports = psutil.Process().memory_info().rss
        self._read = self._highest_sample
        self._highest = 0
        self.method = "highest RSS seen between steps, less that of the imports (this system keeps no usable peak)"

    def reset(self) -> None:
        gc.collect()
        self._highest = 0
        if hasattr(self._backend, "max_memory_reserved"):
            self._backend.empty_cache()
            self._backend.reset_peak_memory_stats()
            self._read, self.method = self._backend.max_memory_reserved, "torch's peak reserved memory over the steps"
            return
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Linux: bring the high-water mark down to the present RSS
        except OSError:
            return  # `method` says what is measured instead
        self._read, self.method = self._high_water_mark, "peak RSS over the steps, less that of the imports"

    def read(self) -> int:
        return self._read()

    def _high_water_mark(self) -> int:
        kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return int(kibibytes) * 1024 - self._imports

    def _highest_sample(self) -> int:
        self._highest = max(self._highest, psutil.Process().memory_info().rss - self._imports)
        return self._highest
