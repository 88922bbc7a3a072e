"""Skips most of a denoising step when little has changed, and extrapolates what the skipped layers would give."""

from hotblocks.runtime.step_cache.applying import check, install, record_of, runner_kind

__all__ = ["check", "install", "record_of", "runner_kind"]
