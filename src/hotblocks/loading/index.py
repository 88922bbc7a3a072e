"""model_index.json: a pipeline's class, and the classes of its components."""

from __future__ import annotations

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from hotblocks.errors import HotblocksError

INDEX_NAME = "model_index.json"
LOAD_IT_YOURSELF = "If you trust it, load it with diffusers and call hotblocks.optimize(pipe)."


@dataclass(frozen=True)
class Index:
    """The classes that a model_index.json names."""

    pipeline_class: Any
    # A class is None where transformers has renamed it: diffusers knows the new name.
    components: dict[str, Any]

    @property
    def models(self) -> dict[str, Any]:
        """The components that have weights."""
        return {name: cls for name, cls in self.components.items() if cls and issubclass(cls, torch.nn.Module)}


def read_json(path: Path) -> dict[str, Any]:
    """Reads a config as strictly as diffusers will, so that the error can name the file."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise HotblocksError(f"Cannot read {path}: {error.strerror}. Copy or download it again.") from None
    except ValueError as error:
        fix = "Download it again, or save it as JSON in UTF-8 with no byte-order mark."
        raise HotblocksError(f"{path} is not valid JSON ({error}). {fix}") from None
    except RecursionError:
        raise HotblocksError(f"{path} is nested too deeply to be a config. Copy or download it again.") from None
    if not isinstance(content, dict):
        raise HotblocksError(f"{path} does not hold a JSON object. Copy or download it again.")
    return content


def read_index(folder: Path, model: str) -> Index:
    content = read_json(folder / INDEX_NAME)
    class_name = content.get("_class_name")
    if isinstance(class_name, list):
        raise _custom_code(model, "pipeline")
    if not isinstance(class_name, str):
        raise HotblocksError(f"{folder / INDEX_NAME} has no _class_name. Use a folder written by save_pretrained.")
    pipeline_class = _diffusers_class(diffusers, class_name, model)
    if not issubclass(pipeline_class, diffusers.DiffusionPipeline):
        raise HotblocksError(f"{model} is a {class_name}, which is no DiffusionPipeline. {LOAD_IT_YOURSELF}")
    components = {}
    for name in inspect.signature(pipeline_class.__init__).parameters:
        match content.get(name):
            case [str(library), str(component_class)]:
                # diffusers would import a file of this name in place of the library.
                if (folder / name / f"{library}.py").exists():
                    raise _custom_code(model, name)
                components[name] = _component_class(library, component_class, name, model)
    return Index(pipeline_class, components)


def _component_class(library: str, class_name: str, name: str, model: str) -> Any:
    if library == "transformers":
        found = getattr(transformers, class_name, None)
        return found if isinstance(found, type) else None
    module = diffusers if library == "diffusers" else getattr(diffusers.pipelines, library, None)
    if module is None:
        raise _custom_code(model, name)
    return _diffusers_class(module, class_name, model)


def _diffusers_class(module: Any, class_name: str, model: str) -> Any:
    found = getattr(module, class_name, None)
    if not isinstance(found, type):
        raise HotblocksError(
            f"{model} needs {class_name!r}, which diffusers {diffusers.__version__} lacks. Run pip install -U diffusers"
        )
    return found


def _custom_code(model: str, part: str) -> HotblocksError:
    return HotblocksError(f"{model} needs custom code for its {part}, which hotblocks never runs. {LOAD_IT_YOURSELF}")
