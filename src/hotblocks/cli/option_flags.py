"""Command-line flags made from the definition of the options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from hotblocks.options import Options


def with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a flag for each option in place of the command's `**options`. One that is not given is None."""
    signature = inspect.signature(command, eval_str=True)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for option in fields(Options):
        flag, about = option.name.replace("_", "-"), option.metadata
        annotation: Any
        if about["switch"]:
            annotation = Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", help=about["help"])]
        else:
            choices = f" One of: {', '.join(about['choices'])}." if about["choices"] else ""
            annotation = Annotated[str | None, typer.Option(f"--{flag}", help=about["help"] + choices)]
        parameters.append(
            inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
