"""From a hub id or a folder to a pipeline. Weights come from safetensors only, and no code of the model's is run."""

from hotblocks.loading.checkpoint import Checkpoint, open_checkpoint
from hotblocks.loading.pipeline import load_pipeline

__all__ = ["Checkpoint", "load_pipeline", "open_checkpoint"]
