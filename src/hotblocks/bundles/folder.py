"""A bundle on disk: its manifest, the files that it vouches for, and writing it whole or not at all."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from hotblocks.bundles.ranges import BACKENDS, describe
from hotblocks.byte_sizes import format_size
from hotblocks.errors import HotblocksError, first_line
from hotblocks.files import check_writable, file_checksum, json_checksum, unwritable

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_KIND = "hotblocks bundle"
_LARGEST_MANIFEST = 64 * 2**20


@dataclass(frozen=True, repr=False)
class Bundle:
    """A bundle's folder and manifest, as `export` returns them. It can stand wherever the folder's path can."""

    folder: Path
    manifest: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Bundle({str(self.folder)!r})"

    def __str__(self) -> str:
        manifest = self.manifest
        size = format_size(sum(self.path(name).stat().st_size for name in manifest["files"]))
        lines = [f"{self.folder}: {manifest['backend']}, {manifest['dtype']}, {size}; {describe(manifest['ranges'])}"]
        for name, model in manifest["models"].items():
            errors = " and ".join(f"{error:.1e}" for error in model["errors"])
            graphs = f"{len(model['graphs'])} graph" + "s" * (len(model["graphs"]) > 1)
            lines.append(f"  {name}: {graphs}, with a relative error against eager of {errors}")
        return "\n".join([*lines, *(f"  {note}" for note in manifest["notes"])])

    def refusal(self, reason: str) -> HotblocksError:
        return HotblocksError(f"The bundle {self.folder} cannot be used: {reason}.")

    def damage(self, fault: str) -> HotblocksError:
        return self.refusal(f"it is damaged, since {fault}. Copy it again, or export it again")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Reports a malformed manifest as damage. Its checksum does not show that hotblocks wrote it."""
        try:
            yield
        except (AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
            raise self.damage(f"its manifest makes no sense ({first_line(error)})") from error

    def path(self, name: str) -> Path:
        parts = PurePosixPath(name).parts
        is_relative = bool(parts) and parts[0] != "/" and ".." not in parts and not {"\\", ":"} & set(name)
        if not is_relative or not Path(os.path.realpath(self.folder / name)).is_relative_to(self.folder):
            raise self.refusal(f"its path {name[:80]!r} leads out of its folder. Copy the files, not links to them")
        return self.folder / name

    def check_files(self) -> None:
        listed = {self.path(name): name for name in self.manifest["files"]}
        try:
            for path, name in listed.items():
                if not path.is_file():
                    raise self.damage(f"{name!r} is missing")
                if file_checksum(path) != self.manifest["files"][name]:
                    raise self.damage(f"{name!r} is cut short or altered")
            # A back end reads what it finds in a graph's folder.
            for graph in (graph for model in self.manifest["models"].values() for graph in model["graphs"]):
                for path in self.path(graph["folder"]).iterdir():
                    if path not in listed and path.name[0] != "." and not path.is_dir():
                        raise self.damage(f"its manifest does not list {path.name!r} in {graph['folder']!r}")
        except OSError as error:
            raise self.refusal(f"{error.filename} cannot be read ({error.strerror})") from None


def open_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Opens a bundle, reading and checking only its manifest."""
    root = Path(os.path.realpath(os.path.expanduser(folder)))
    root = root.parent if root.name == MANIFEST and os.path.isfile(root) else root
    unread = Bundle(root, {})
    if not os.path.isfile(file := unread.path(MANIFEST)):
        fault = f"it has no {MANIFEST}" if os.path.isdir(root) else "there is no such folder"
        raise unread.refusal(f"{fault}. Name the --output of `hotblocks export`")
    try:
        manifest = json.loads(file.read_bytes()) if file.stat().st_size <= _LARGEST_MANIFEST else None
    except OSError as error:
        raise unread.refusal(f"{MANIFEST} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError):
        raise unread.damage(f"{MANIFEST} is cut short or altered") from None
    if not isinstance(manifest, dict) or manifest.get("kind") != _KIND:
        raise unread.refusal(f"its {MANIFEST} is not a bundle's. Name the --output of `hotblocks export`")
    if isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION:
        raise unread.refusal(f"it has format {version}, and this hotblocks reads {FORMAT_VERSION}. Upgrade hotblocks")
    if manifest.pop("checksum", None) != json_checksum(manifest) or version != FORMAT_VERSION:
        raise unread.damage(f"{MANIFEST} was altered")
    if manifest.get("backend") not in BACKENDS:
        raise unread.refusal(f"this hotblocks has no back end {manifest.get('backend')!r}. Upgrade hotblocks")
    return Bundle(root, manifest)


def seal(folder: Path, facts: dict[str, Any]) -> None:
    """Write the manifest of the files that are there."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = {name: file_checksum(folder / name) for name in names if name != MANIFEST}
    write_manifest(folder, {"kind": _KIND, "format_version": FORMAT_VERSION, **facts, "files": files})


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps({**manifest, "checksum": json_checksum(manifest)}, indent=1)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def check_destination(output: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """Fail now, before the slow work. Nothing but a bundle's own files is ever replaced."""
    target = Path(os.path.realpath(os.path.expanduser(output)))
    # A bundle takes its folder's place. A mount point cannot give that up, and a shell would be left in the old one.
    if os.path.ismount(target) or os.path.realpath(os.curdir) == str(target):
        what = "a mount point" if os.path.ismount(target) else "the current folder"
        raise HotblocksError(f"{target} is {what}, which a bundle cannot replace. Name a new folder in it as --output.")
    check_writable(target.with_name(secrets.token_hex(6)), overwrite=False)
    try:
        _check_replaceable(target, overwrite=overwrite)
    except OSError as error:
        raise unwritable(target, error) from None
    return target


def _check_replaceable(target: Path, *, overwrite: bool) -> None:
    if os.path.lexists(target) and not target.is_dir():
        raise HotblocksError(f"{target} is a file, and a bundle is a folder. Choose another --output.")
    if not target.is_dir() or not any(target.iterdir()):
        return
    try:
        own = {MANIFEST, *open_bundle(target).manifest["files"]}
    except (HotblocksError, KeyError, TypeError):
        raise HotblocksError(f"{target} is neither empty nor a sound bundle. Choose another --output.") from None
    if not overwrite:
        raise HotblocksError(f"{target} already holds a bundle. Choose another --output, or pass --overwrite.")
    for path in target.rglob("*"):
        if not path.is_dir() and path.name != ".DS_Store" and path.relative_to(target).as_posix() not in own:
            raise HotblocksError(f"{path} is no part of the bundle there, and would be lost. Move it away first.")


@contextmanager
def drafted(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder, which becomes `target` if the block ends well and is removed if not."""
    draft, old = (target.with_name(f".{word}-{secrets.token_hex(6)}") for word in ("partial", "replaced"))
    try:
        draft.mkdir(parents=True)
        yield draft
        check_destination(target, overwrite=overwrite)  # It may have been written to meanwhile.
        if target.exists():
            target.rename(old)
        draft.rename(target)
    except OSError as error:
        raise unwritable(target, error) from None
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for scratch in (draft, old):
            shutil.rmtree(scratch, ignore_errors=True)
