"""LoRAs as inputs of a graph, so that another adapter or scale needs no other graph."""

from hotblocks.lora.adapters.family import Adaptation, Families

__all__ = ["Adaptation", "Families"]
