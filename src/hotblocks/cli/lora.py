"""A command's LoRA: finding its file, checking that it fits the model, and applying it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from hotblocks.errors import HotblocksError, first_line, is_out_of_memory

if TYPE_CHECKING:
    from hotblocks.cli.presets import Preset
    from hotblocks.loading import Checkpoint

# A layer's name, and the rest. In the oldest formats the layer is a whole attention, as in attn1.processor.to_q_lora.
_KEY = re.compile(r"(.+?)\.((?:processor\.)?[^.]*lora.*)")


@dataclass(frozen=True)
class Lora:
    path: Path | None  # None until it is downloaded
    fused: bool
    repo: str | None = None
    file: str | None = None  # within the repository

    def downloaded(self) -> Lora:
        if self.repo is None or self.file is None:
            return self
        import huggingface_hub

        try:
            return replace(self, path=Path(huggingface_hub.hf_hub_download(self.repo, self.file)))
        except Exception as error:  # Network errors are the HTTP client's own, and the hub library changes its client.
            raise HotblocksError(
                f"Cannot download the LoRA {self.file} from {self.repo} ({first_line(error)}). "
                "Check the network and run again, or give --lora-path."
            ) from None

    def check_against(self, checkpoint: Checkpoint) -> None:
        """From the model's headers alone. Given a LoRA for another model, diffusers warns and carries on without it."""
        from hotblocks.loading.index import read_json

        if not hasattr(checkpoint.pipeline_class, "lora_state_dict"):
            raise HotblocksError(f"{checkpoint.pipeline_class.__name__} takes no LoRA. Leave --lora-path out.")
        extra = {}
        if "unet" in checkpoint.models:  # kohya's numbering of blocks is translated by the UNet's depth
            extra["unet_config"] = SimpleNamespace(**read_json(checkpoint.models["unet"].folder / "config.json"))
        with self._explained():
            converted = checkpoint.pipeline_class.lora_state_dict(**self._location(), **extra)
        layers: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, tensor in (converted[0] if isinstance(converted, tuple) else converted).items():
            if match := _KEY.fullmatch(key):
                layers[_layer_name(match[1])][match[2]] = tensor.shape
        shapes = _layer_shapes(checkpoint)
        if not any(name in shapes and _fits(factors, shapes[name]) for name, factors in layers.items()):
            raise HotblocksError(
                f"The LoRA {self.path} matches no layer of {checkpoint.name} in name and shape. "
                "Use one that was trained for this model."
            )

    def apply(self, pipe: Any) -> None:
        with self._explained():
            pipe.load_lora_weights(**self._location())
            if not any(pipe.get_list_adapters().values()):
                raise HotblocksError(f"diffusers applied the LoRA {self.path} to no layer. Use one for this model.")
            if self.fused:
                pipe.fuse_lora()
                pipe.unload_lora_weights()

    def to_dict(self) -> dict[str, Any]:
        return {"repo": self.repo, "file": self.file or str(self.path), "fused": self.fused}

    def _location(self) -> dict[str, Any]:
        assert self.path is not None
        return {
            "pretrained_model_name_or_path_or_dict": str(self.path.parent),
            "weight_name": self.path.name,
            "use_safetensors": True,  # Left unsaid, a file that does not parse is unpickled.
            "local_files_only": True,
        }

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each format has its own converter, which may fail with any type of error.
            if isinstance(error, HotblocksError) or is_out_of_memory(error):
                raise
            raise HotblocksError(
                f"Cannot load the LoRA {self.path} ({first_line(error)}). Check that it is whole, and for this model."
            ) from error


def choose_lora(lora_path: str | None, preset: Preset | None, steps: int | None, *, may_fuse: bool) -> Lora | None:
    """Only a preset's LoRA is fused, as its makers run it: in half precision, fusing rounds part of a LoRA away."""
    if lora_path is not None and not lora_path.strip():
        raise HotblocksError("--lora-path is empty. Give a .safetensors file, or its folder.")
    path = None if lora_path is None else Path(os.path.expanduser(lora_path))
    if preset is None or preset.lora is None:
        if path is None and not may_fuse:
            raise HotblocksError("--disable-fuse-lora needs a LoRA. Add --lora-path, or leave it out.")
        return None if path is None else Lora(_checked(_only_file(path) if os.path.isdir(path) else path), fused=False)
    own, steps = preset.lora, steps or preset.flags["steps"]
    fused = own.fused and may_fuse
    if path is not None and not os.path.isdir(path):
        return Lora(_checked(path), fused)
    if steps not in own.steps:
        raise HotblocksError(
            f"{preset.name} has no LoRA for {steps} steps. Use --steps {' or '.join(map(str, own.steps))}, "
            "or name a file with --lora-path."
        )
    file = own.file.format(steps=steps)
    if path is None:
        return Lora(None, fused, own.repo, file)
    alone = path / Path(file).name  # downloaded without the repository's folders
    return Lora(_checked(alone if os.path.exists(alone) else path / file), fused)


def _only_file(folder: Path) -> Path:
    found = sorted(folder.glob("*.safetensors"))
    if len(found) != 1:
        raise HotblocksError(f"{folder} holds {len(found)} .safetensors files. Give --lora-path the LoRA's own file.")
    return found[0]


def _checked(path: Path) -> Path:
    if not os.path.isfile(path):
        raise HotblocksError(f"There is no LoRA file {path}. Give --lora-path a .safetensors file, or its folder.")
    if path.suffix != ".safetensors":
        raise HotblocksError(f"{path} is not a .safetensors file, and unpickling can run code. Convert it first.")
    return path


def _layer_name(name: str) -> str:
    return name.replace(".text_model.", ".")  # CLIP is saved with and without this level


def _layer_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...] | None]:
    """Every layer, and its parent. The shape is None for a parent, and for a weight that quantising has packed."""
    shapes: dict[str, tuple[int, ...] | None] = {}
    for component, stored in checkpoint.models.items():
        for name, entry in (item for shard in stored.shards for item in shard.header.items()):
            if name.endswith(".weight"):
                layer = _layer_name(f"{component}.{name}").removesuffix(".weight")
                shapes.setdefault(layer.rpartition(".")[0], None)
                shapes[layer] = tuple(entry.shape) if entry.dtype and entry.dtype.is_floating_point else None
    return shapes


def _fits(factors: dict[str, Any], shape: tuple[int, ...] | None) -> bool:
    down = next((size for name, size in factors.items() if re.search(r"(lora_A|down)\.weight$", name)), None)
    up = next((size for name, size in factors.items() if re.search(r"(lora_B|up)\.weight$", name)), None)
    if down is None or up is None:
        return False
    return shape is None or (*up[:1], *down[1:2]) == shape[:2]
