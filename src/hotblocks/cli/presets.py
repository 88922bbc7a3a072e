"""Names that stand for a model with its settings. They are rows of presets.json."""

from __future__ import annotations

import difflib
import json
import os
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from hotblocks.errors import HotblocksError

if TYPE_CHECKING:
    from hotblocks.loading import Checkpoint


@dataclass(frozen=True)
class PresetLora:
    repo: str
    file: str  # within the repository, with {steps} to fill in
    steps: list[int]  # the step counts that have a file
    fused: bool


@dataclass(frozen=True)
class Preset:
    name: str
    model: str
    pipeline: str
    flags: dict[str, Any]  # defaults for the flags of `generate`
    images: list[str]  # names in samples.py
    stored_as: str | None = None  # another class that the same components may be saved under
    scheduler: dict[str, Any] | None = None  # a whole config, in place of the checkpoint's
    lora: PresetLora | None = None

    def with_own_pipeline(self, checkpoint: Checkpoint) -> Checkpoint:
        import diffusers

        # One family's scheduler and guidance mostly run on another's weights without complaint, and make noise.
        if (found := checkpoint.pipeline_class.__name__) not in (self.pipeline, self.stored_as):
            raise HotblocksError(
                f"{self.name} is for a {self.pipeline}, and {checkpoint.name} holds a {found}. "
                "Correct --model-path, or give that model in place of the preset's name."
            )
        if not hasattr(diffusers, self.pipeline):
            raise HotblocksError(f"{self.name} needs diffusers' {self.pipeline}. Run pip install -U diffusers")
        return replace(checkpoint, pipeline_class=getattr(diffusers, self.pipeline))


def read_presets() -> dict[str, Preset]:
    data = json.loads(files("hotblocks.cli").joinpath("presets.json").read_text(encoding="utf-8"))
    return {
        name: Preset(
            name,
            row["model"],
            row["pipeline"],
            flags={"prompt": data["prompts"][row["prompt"]], **row["flags"]},
            images=row.get("images", []),
            stored_as=row.get("stored_as"),
            scheduler=data["schedulers"][row["scheduler"]] if "scheduler" in row else None,
            lora=PresetLora(**row["lora"]) if "lora" in row else None,
        )
        for name, row in data["presets"].items()
    }


def is_pipeline_folder(name: str) -> bool:
    return os.path.exists(os.path.join(name, "model_index.json"))


def find_preset(name: str, model_path: str | None) -> Preset | None:
    """None if `name` is a folder or a hub id. A pipeline's folder wins over a preset, unless --model-path is given."""
    presets = read_presets()
    if name in presets and (model_path is not None or not is_pipeline_folder(name)):
        return presets[name]
    is_bare_word = not os.path.dirname(name) and not name.startswith((".", "~")) and not os.path.exists(name)
    if is_bare_word and (near := difflib.get_close_matches(name.lower().replace("-", "_"), presets, 1)):
        raise HotblocksError(
            f"There is no preset or folder {name!r}. Did you mean {near[0]}? `hotblocks generate list` names them all."
        )
    if model_path is not None:
        raise HotblocksError(
            f"--model-path points a preset at a folder, and {name!r} is no preset. Give the folder in its place."
        )
    return None


def print_presets(*, as_json: bool) -> None:
    presets = read_presets().values()
    if as_json:
        rows = [{"name": each.name, "model": each.model, "lora": each.lora and each.lora.repo} for each in presets]
        print(json.dumps({"format_version": 1, "presets": rows}))
        return
    width = max(len(preset.name) for preset in presets)
    for preset in presets:
        print(f"{preset.name:{width}}  {preset.model}" + (f" + {preset.lora.repo}" if preset.lora else ""))
