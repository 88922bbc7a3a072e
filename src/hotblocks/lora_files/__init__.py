"""Loads LoRA files in the spellings that people download, and refuses one that would do nothing."""

from hotblocks.lora_files.loader import install, load, match_file, uninstall
from hotblocks.lora_files.matching import Target

__all__ = ["Target", "install", "load", "match_file", "uninstall"]
