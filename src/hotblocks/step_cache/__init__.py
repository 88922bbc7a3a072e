"""Skips most of a denoising step when little has changed, and extrapolates what the skipped layers would give."""

from hotblocks.step_cache.setup import check, executor_kind, install, record_of

__all__ = ["check", "executor_kind", "install", "record_of"]
