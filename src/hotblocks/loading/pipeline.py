"""Building the pipeline from a checked checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
import transformers

from hotblocks.errors import HotblocksError, first_line, is_out_of_memory
from hotblocks.loading.checkpoint import Checkpoint, StoredModel


def load_pipeline(checkpoint: Checkpoint, dtype: torch.dtype | None) -> diffusers.DiffusionPipeline:
    """The pipeline, on the CPU."""
    # Models are loaded apart, because only then do the libraries say which weights the files lacked.
    models = {name: _load_model(stored, dtype or torch.float32) for name, stored in checkpoint.models.items()}
    with _explained(checkpoint.name):
        pipe = checkpoint.pipeline_class.from_pretrained(
            str(checkpoint.folder), use_safetensors=True, local_files_only=True, **models
        )
    for name, component in vars(pipe).items():
        tokenizer = component.tokenizer if _is_text_processor(component) else component
        # With no vocabulary file, transformers builds a tokenizer that reads every word as unknown.
        if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) and _has_no_words(tokenizer):
            raise HotblocksError(
                f"{checkpoint.name} is incomplete: its {name} has no vocabulary. Copy or download it again."
            )
    return pipe


def _load_model(stored: StoredModel, dtype: torch.dtype) -> torch.nn.Module:
    dtype_keyword = "dtype" if issubclass(stored.model_class, transformers.PreTrainedModel) else "torch_dtype"
    with _explained(str(stored.folder)):
        model, outcome = stored.model_class.from_pretrained(
            str(stored.folder),
            variant=stored.variant,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            **{dtype_keyword: dtype},
        )
    # diffusers trusts a shard index, so a weight that its shard lacks is not reported; it stays on the meta device.
    unfilled = {name for name, weight in model.named_parameters() if weight.is_meta}
    if missing := sorted(unfilled.union(outcome["missing_keys"])):
        raise HotblocksError(
            f"The files in {stored.folder} lack {len(missing)} of {type(model).__name__}'s weights, such as "
            f"{missing[0]}, so its pictures would be wrong. Download it again, or export it again."
        )
    return model


def _is_text_processor(component: Any) -> bool:
    return isinstance(component, transformers.ProcessorMixin) and hasattr(component, "tokenizer")


def _has_no_words(tokenizer: Any) -> bool:
    return len(tokenizer) - len(tokenizer.added_tokens_decoder) < 10


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise HotblocksError(f"{source} needs a package that is missing: {' '.join(str(error).split())}") from error
    except Exception as error:  # A bad config fails in the model's own constructor, with any type of error.
        if is_out_of_memory(error):
            raise HotblocksError(f"Out of memory while loading {source}. Use dtype bf16, or a smaller model.") from None
        if re.search("ignore_mismatched_sizes|size mismatch", str(error)):
            cause = "its weights do not have the shapes that its config.json gives"
        else:
            cause = first_line(error).rstrip(".")
        raise HotblocksError(f"Cannot load {source}: {cause}. Copy or download it again.") from error
