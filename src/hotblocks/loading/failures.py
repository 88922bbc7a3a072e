"""The libraries' loading errors, in our words."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hotblocks.errors import HotblocksError, first_line, is_out_of_memory


def is_shape_mismatch(error: Exception) -> bool:
    return re.search("ignore_mismatched_sizes|size mismatch", str(error)) is not None


@contextmanager
def explained(source: str) -> Iterator[None]:
    try:
        yield
    except HotblocksError:
        raise
    except ImportError as error:
        raise HotblocksError(f"{source} needs a package that is missing: {' '.join(str(error).split())}") from error
    except Exception as error:  # A bad config fails in the model's own constructor, with any type of error.
        if is_out_of_memory(error):
            fix = "Set a smaller `memory` (--memory), or use dtype bf16."
            raise HotblocksError(f"Out of memory while loading {source}. {fix}") from None
        if is_shape_mismatch(error):
            cause = "its weights do not have the shapes that its config.json gives"
        else:
            cause = first_line(error).rstrip(".")
        raise HotblocksError(f"Cannot load {source}: {cause}. Copy or download it again.") from error
