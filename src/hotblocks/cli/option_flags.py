"""Command-line flags made from a definition, such as that of the options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from hotblocks.options import Options

Command = Callable[..., None]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_flags(annotations: dict[str, Any]) -> Callable[[Command], Command]:
    """Show typer these flags in place of the command's `**keywords`. One that is not given is None."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add


def with_option_flags(command: Command) -> Command:
    """A flag for each option."""
    annotations: dict[str, Any] = {}
    for option in fields(Options):
        on, off, about = flag(option.name), flag(f"no_{option.name}"), option.metadata
        if about["switch"]:
            annotations[option.name] = Annotated[bool | None, typer.Option(f"{on}/{off}", help=about["help"])]
        else:
            choices = f" One of: {', '.join(about['choices'])}." if about["choices"] else ""
            annotations[option.name] = Annotated[str | None, typer.Option(on, help=about["help"] + choices)]
    return with_flags(annotations)(command)
