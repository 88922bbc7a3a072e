"""A pipeline's files on disk, found and checked."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotblocks.errors import HotblocksError
from hotblocks.loading import hub
from hotblocks.loading.configs import check_config
from hotblocks.loading.header import Header
from hotblocks.loading.index import INDEX_NAME, Index, read_index, read_json
from hotblocks.loading.single_file import SingleFile
from hotblocks.loading.stored import StoredModel, in_folder

logger = logging.getLogger("hotblocks")

_DENOISERS = ("transformer", "unet")


@dataclass(frozen=True)
class Checkpoint:
    """A pipeline's class, its folder, and each of its components that has weights."""

    name: str  # the hub id, the folder or the single file
    folder: Path
    commit: str | None  # for a model from the hub
    pipeline_class: Any
    models: dict[str, StoredModel]
    config_from: str | None = None  # for a single file: the hub id or the folder that gave the rest
    left_out: tuple[str, ...] = ()  # components that the folder names, and that the pipeline goes without

    @property
    def denoiser(self) -> str:
        return _denoiser(self.models, self.name)

    @property
    def scheduler_settings(self) -> dict[str, Any]:
        """The scheduler's settings that the denoiser's single file asks for."""
        return next((dict(self.models[name].scheduler_settings) for name in _DENOISERS if name in self.models), {})

    @property
    def has_vae(self) -> bool:
        """Whether it denoises latents, as opposed to pixels."""
        labels = [f"{name} {stored.model_class.__name__}".lower() for name, stored in self.models.items()]
        return any(word in label for label in labels for word in ("vae", "vq", "autoencoder"))


@dataclass(frozen=True)
class _Folder:
    """A pipeline's folder with its index read, before its weights are opened."""

    name: str
    path: Path
    commit: str | None
    index: Index
    on_hub: dict[Path, Header]

    def place(self, component: str) -> Path:
        return self.path / component if (self.path / component).is_dir() else self.path

    def checkpoint(self, supplied: dict[str, StoredModel], left_out: tuple[str, ...] = ()) -> Checkpoint:
        for name, component_class in self.index.components.items():
            file = name not in self.index.models and getattr(component_class, "config_name", None)
            if file and (self.place(name) / file).is_file():
                check_config(self.place(name) / file, component_class)
        models = {
            name: supplied.get(name) or in_folder(self.place(name), model_class, name, self.name, self.on_hub)
            for name, model_class in self.index.models.items()
            if name not in left_out
        }
        return Checkpoint(self.name, self.path, self.commit, self.index.pipeline_class, models, left_out=left_out)


def open_checkpoint(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    headers_only: bool = False,
    config_from: str | os.PathLike[str] | None = None,
    transformer: str | None = None,
) -> Checkpoint:
    """Find a hub id, a hub address, a folder or a single file, download what is needed, and check that it is whole.

    With `headers_only`, no weights are downloaded. Its models can then be built and measured, but not run.
    `config_from` is the pipeline that supplies what a single file lacks. `transformer`, a folder or a single file,
    takes the place of the denoiser.
    """
    if not isinstance(model, str | os.PathLike):
        kind = type(model).__name__
        raise HotblocksError(f"The model must be a hub id or a folder, not a {kind}. For a pipeline, call optimize.")
    path = Path(os.path.expanduser(model))
    if (os.path.isfile(path) and path.name != INDEX_NAME) or _names_absent_file(model):
        if transformer is not None:
            raise HotblocksError(f"{path} has a denoiser of its own. Leave --transformer-path out.")
        return _open_single_file(SingleFile(path), config_from, revision, headers_only)
    if config_from is not None:
        raise HotblocksError(f"--config-from is for a single file, and {model} is not one. Leave it out.")
    if transformer is None:
        return _find(model, revision, headers_only, lambda _: True).checkpoint({})
    configs = _find(model, revision, True, lambda _: False)
    denoiser = _denoiser(configs.index.models, configs.name)
    replacement = _open_denoiser(Path(os.path.expanduser(transformer)), configs, denoiser)
    return _find(model, revision, headers_only, lambda name: name != denoiser).checkpoint({denoiser: replacement})


def is_local(model: str | os.PathLike[str]) -> bool:
    """Whether it is meant as a path, and not as a hub id."""
    text = os.fspath(model)
    looks_so = isinstance(model, os.PathLike) or text.startswith((".", "~")) or os.path.isabs(text)
    return looks_so or os.path.exists(text) or _names_absent_file(model)


def _names_absent_file(model: str | os.PathLike[str]) -> bool:
    text = os.path.expanduser(model)
    is_address = hub.parse_hub_name(text)[0] != text
    return text.endswith((".safetensors", ".ckpt")) and not is_address and not os.path.exists(text)


def _find(
    model: str | os.PathLike[str], revision: str | None, headers_only: bool, wanted: Callable[[str], bool]
) -> _Folder:
    text = os.fspath(model)
    if not text.strip():
        raise HotblocksError("The model's name is empty. Give a folder, or a hub id such as owner/name.")
    if is_local(model):
        folder = _local_folder(Path(os.path.expanduser(text)), revision)
        return _Folder(str(folder), folder, None, read_index(folder, str(folder)), {})
    name, pasted_revision = hub.parse_hub_name(text.strip())
    folder, on_hub = hub.fetch(name, revision or pasted_revision, headers_only, wanted)
    return _Folder(name, folder, folder.name, read_index(folder, name), on_hub)


def _denoiser(components: Collection[str], model: str) -> str:
    if found := next((name for name in _DENOISERS if name in components), None):
        return found
    raise HotblocksError(f"{model} has neither a transformer nor a unet. Give a pipeline that has one.")


def _open_single_file(
    file: SingleFile, config_from: str | os.PathLike[str] | None, revision: str | None, headers_only: bool
) -> Checkpoint:
    fix = "Name the pipeline that it was made from with --config-from."
    source = file.usual_configs() if config_from is None else config_from
    try:
        configs = _find(source, revision, True, lambda _: False)
    except HotblocksError as error:
        if config_from is not None:
            raise
        raise HotblocksError(
            f"{file.path} needs the configs of {source}, or a folder of them given with --config-from. {error}"
        ) from None
    classes = configs.index.models
    denoiser = _denoiser(classes, configs.name)
    held = {denoiser: file.as_denoiser(classes[denoiser], configs.place(denoiser), fix, is_guess=config_from is None)}
    held |= file.companions(classes, configs.path, fix)
    rest = _find(source, revision, headers_only, lambda name: name not in held)
    # No single file holds a safety checker, so a folder of configs need not either.
    has_checker = rest.commit is not None or any(rest.place("safety_checker").glob("*.safetensors"))
    left_out = ("safety_checker",) if "safety_checker" in classes and not has_checker else ()
    borrowed = [name for name in classes if name not in held and name not in left_out]
    if not headers_only:
        logger.info("Taking the %s from %s.", ", ".join(["configs", *borrowed]), rest.name)
    return replace(rest.checkpoint(held, left_out), name=str(file.path), config_from=rest.name)


def _open_denoiser(path: Path, configs: _Folder, denoiser: str) -> StoredModel:
    model_class = configs.index.models[denoiser]
    if not os.path.isdir(path):
        fix = f"Give --transformer-path one that is for {configs.name}."
        return SingleFile(path).as_denoiser(model_class, configs.place(denoiser), fix)
    folder = path / denoiser if (path / denoiser).is_dir() else path
    if not (folder / "config.json").exists():
        raise HotblocksError(f"{folder} has no config.json. Give --transformer-path a model's folder, or its file.")
    if (found := read_json(folder / "config.json").get("_class_name")) != model_class.__name__:
        raise HotblocksError(
            f"{folder} is of class {found}, and {configs.name} needs {model_class.__name__}. "
            "Correct --transformer-path."
        )
    return in_folder(folder, model_class, denoiser, str(path), {})


def _local_folder(path: Path, revision: str | None) -> Path:
    if not os.path.exists(path):
        raise HotblocksError(f"There is no folder {path}. Check the path, or give a hub id such as owner/name.")
    if revision is not None:
        raise HotblocksError(f"{path} is a local folder, which has no revisions. Leave the revision out.")
    folder = path.parent if path.name == INDEX_NAME else path
    if not folder.is_dir():
        raise HotblocksError(f"{path} is not a pipeline's folder. Give a folder written by save_pretrained.")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise HotblocksError(f"Cannot read {folder}. Check its permissions.")
    if not (folder / INDEX_NAME).exists():
        nearby = [*folder.absolute().parent.glob(INDEX_NAME), *folder.glob(f"*/{INDEX_NAME}")]
        nearby += folder.glob(f"snapshots/*/{INDEX_NAME}")
        fix = f"Did you mean {nearby[0].parent}?" if nearby else "Use a folder written by save_pretrained."
        raise HotblocksError(f"{folder} is not a diffusers pipeline: it has no {INDEX_NAME}. {fix}")
    return folder
