"""From a hub id, a folder or a file to a pipeline. Only safetensors are read, and no code of the model's is run."""

from hotblocks.loading.checkpoint import Checkpoint, open_checkpoint
from hotblocks.loading.model import load_model
from hotblocks.loading.pipeline import load_pipeline
from hotblocks.loading.stored import StoredModel

__all__ = ["Checkpoint", "StoredModel", "load_model", "load_pipeline", "open_checkpoint"]
