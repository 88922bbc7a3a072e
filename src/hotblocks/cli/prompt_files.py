"""The files of --prompts. Each is named for all that decides its picture, so a rerun can tell what is done."""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

import hotblocks
from hotblocks.errors import HotblocksError
from hotblocks.loading.index import INDEX_NAME, read_json

if TYPE_CHECKING:
    from hotblocks.cli.prompts import Prompt
    from hotblocks.cli.run import Run
    from hotblocks.loading import Checkpoint

ID_KEY = "prompt_id"
# Options that change a picture by rounding at most. The dtype counts as it was resolved.
_NO_MATTER = {"device", "dtype", "memory", "mode", "shapes", "cuda_graphs", "backend", "compile", "strict", "parallel"}
_SETTINGS_SUFFIXES = (".json", ".txt", ".model", ".jinja")
_PNG_END = b"IEND\xaeB`\x82"
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class PromptFiles:
    id: str
    paths: list[Path]  # one for each of a batch

    @classmethod
    def named(cls, prompt: Prompt, recipe: str, folder: Path, batch: int, suffix: str) -> PromptFiles:
        identity = _digest([recipe, prompt.text, prompt.repeats])
        # ASCII, which every locale and file system spells alike.
        letters = unicodedata.normalize("NFKD", prompt.text).encode("ascii", "ignore").decode()
        label = re.sub(r"\W+", "-", letters.lower())[:_LONGEST_LABEL].strip("-") or "prompt"
        endings = [""] if batch == 1 else [f"-{index}" for index in range(batch)]
        return cls(identity, [folder / f"{label}-{identity}{ending}{suffix}" for ending in endings])

    def missing(self) -> list[Path]:
        """Those to write. A power cut can leave one empty or cut short. Any other content is not ours to replace."""
        return [path for path in self.paths if not self._is_done(path)]

    def _is_done(self, path: Path) -> bool:
        mark = json.dumps({ID_KEY: self.id})[1:-1].encode()
        try:
            if not path.exists() or path.stat().st_size == 0:
                return False
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                # The settings come before a PNG's pixels, and after an MP4's.
                if path.suffix == ".png" and content.find(mark) >= 0:
                    return content.rfind(_PNG_END) >= 0
                if content.rfind(mark) >= 0:
                    return True
        except OSError as error:
            raise HotblocksError(f"Cannot read {path}: {error.strerror}. Choose another --output.") from None
        raise HotblocksError(f"{path} is not the file that its prompt made. Move it away, or pass --overwrite.")


def recipe_of(run: Run) -> str:
    """Stands for all but the prompt that decides a picture. Inputs count by their content, weights by size and date."""
    job, call = run.job, run.call
    loras = [(lora.to_dict(), _stamp(lora.path)) for lora in (run.lora, *run.loras) if lora and lora.path]
    # A named attention back end counts, since some quantise.
    options = {name: value for name, value in job.options.items() if (name, value) != ("attention", "auto")}
    return _digest(
        {
            "model": [run.checkpoint.commit, call.name, *_model_files(run.checkpoint)],
            "loras": loras,
            "flags": {flag: call.given.get(flag) for flag in call.given.keys() - {"prompt"}},
            "scheduler": [job.scheduler, job.preset and job.preset.scheduler],
            "vae": job.vae_modes,
            "dtype": hotblocks.report(run.pipe).dtype,
            "options": {name: value for name, value in options.items() if name not in _NO_MATTER},
        }
    )


def _model_files(checkpoint: Checkpoint) -> Iterator[Any]:
    for name, model in sorted(checkpoint.models.items()):
        for part in model.parts or [model]:
            yield name, part.config, [_stamp(shard.file.name) for shard in part.shards if shard.file]
    if checkpoint.scheduler_settings:
        yield checkpoint.scheduler_settings
    if checkpoint.commit is None:  # Else that stands for the scheduler's and the tokenizers' files.
        components = read_json(checkpoint.folder / INDEX_NAME)
        files = sorted(file for file in checkpoint.folder.glob("*/*") if file.parent.name in components)
        yield components, [_stamp(file) for file in files if file.suffix in _SETTINGS_SUFFIXES]


def _stamp(path: str | Path) -> tuple[str, int, int]:
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns


def _digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=_spell).encode()).hexdigest()[:16]


def _spell(value: Any) -> Any:
    if isinstance(value, Image.Image):
        return value.mode, value.size, hashlib.sha256(value.tobytes()).hexdigest()
    return repr(value)
