"""A pipeline's files on disk, found and checked."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotblocks.errors import HotblocksError
from hotblocks.loading import hub
from hotblocks.loading.header import Header
from hotblocks.loading.index import INDEX_NAME, LOAD_IT_YOURSELF, read_index, read_json
from hotblocks.loading.weights import Shard, choose_weights, open_weights


@dataclass(frozen=True)
class StoredModel:
    """A component that has weights."""

    model_class: Any
    folder: Path
    variant: str | None
    shards: tuple[Shard, ...] = field(repr=False)

    @property
    def is_downloaded(self) -> bool:
        return all(shard.file for shard in self.shards)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id or the folder
    folder: Path
    commit: str | None  # for a model from the hub
    pipeline_class: Any
    models: dict[str, StoredModel]

    @property
    def has_vae(self) -> bool:
        """Whether it denoises latents, as opposed to pixels."""
        labels = [f"{name} {stored.model_class.__name__}".lower() for name, stored in self.models.items()]
        return any(word in label for label in labels for word in ("vae", "vq", "autoencoder"))


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, *, headers_only: bool = False
) -> Checkpoint:
    """Find a hub id, a hub address or a folder, download what is needed, and check that it is whole.

    With `headers_only`, no weights are downloaded. Its models can then be built and measured, but not run.
    """
    if not isinstance(model, str | os.PathLike):
        kind = type(model).__name__
        raise HotblocksError(f"The model must be a hub id or a folder, not a {kind}. For a pipeline, call optimize.")
    text = os.fspath(model)
    if not text.strip():
        raise HotblocksError("The model's name is empty. Give a folder, or a hub id such as owner/name.")
    path = os.path.expanduser(text)
    commit = None
    on_hub: dict[Path, Header] = {}
    if os.path.exists(path) or isinstance(model, os.PathLike) or text.startswith((".", "~")) or os.path.isabs(path):
        folder = _local_folder(Path(path), revision)
        name = str(folder)
    else:
        name, pasted_revision = hub.parse_hub_name(text.strip())
        folder, on_hub = hub.fetch(name, revision or pasted_revision, headers_only)
        commit = folder.name
    index = read_index(folder, name)
    models = {}
    for component, model_class in index.models.items():
        place = folder / component if (folder / component).is_dir() else folder
        names = {file.name for file in (*place.glob("*"), *on_hub) if file.parent == place}
        weights = choose_weights(names, component, name)
        shards = open_weights(place, weights, model_class, on_hub)
        read_json(place / "config.json")
        models[component] = StoredModel(model_class, place, weights.variant, shards)
    return Checkpoint(name, folder, commit, index.pipeline_class, models)


def _local_folder(path: Path, revision: str | None) -> Path:
    if not os.path.exists(path):
        raise HotblocksError(f"There is no folder {path}. Check the path, or give a hub id such as owner/name.")
    if revision is not None:
        raise HotblocksError(f"{path} is a local folder, which has no revisions. Leave the revision out.")
    folder = path.parent if path.name == INDEX_NAME else path
    if not folder.is_dir():
        raise HotblocksError(f"{path} is a single file, not a pipeline's folder. {LOAD_IT_YOURSELF}")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise HotblocksError(f"Cannot read {folder}. Check its permissions.")
    if not (folder / INDEX_NAME).exists():
        nearby = [*folder.absolute().parent.glob(INDEX_NAME), *folder.glob(f"*/{INDEX_NAME}")]
        nearby += folder.glob(f"snapshots/*/{INDEX_NAME}")
        fix = f"Did you mean {nearby[0].parent}?" if nearby else "Use a folder written by save_pretrained."
        raise HotblocksError(f"{folder} is not a diffusers pipeline: it has no {INDEX_NAME}. {fix}")
    return folder
