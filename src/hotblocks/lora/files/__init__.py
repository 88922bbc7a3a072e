"""Loads LoRA files in the spellings that people download. Each applies whole, or is refused."""

from hotblocks.lora.files.loader import check_file, install, load, uninstall
from hotblocks.lora.files.target import Target

__all__ = ["Target", "check_file", "install", "load", "uninstall"]
