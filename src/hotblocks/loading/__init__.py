"""From a hub id or a folder to a pipeline. Weights come from safetensors only, and no code of the model's is run."""

from hotblocks.loading.checkpoint import Checkpoint, StoredModel, open_checkpoint
from hotblocks.loading.model import load_model
from hotblocks.loading.pipeline import load_pipeline

__all__ = ["Checkpoint", "StoredModel", "load_model", "load_pipeline", "open_checkpoint"]
