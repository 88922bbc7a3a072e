"""The `hotblocks` command. Commands import torch only once they run, so that `--help` is instant."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.metadata import version
from typing import Annotated

import typer

from hotblocks.cli import cache
from hotblocks.cli.bench import BenchCommand, bench
from hotblocks.cli.crashes import refusal_by_model
from hotblocks.cli.explain import explain
from hotblocks.cli.export import ExportCommand, export
from hotblocks.cli.generate import generate
from hotblocks.cli.import_noise import without_import_noise
from hotblocks.cli.inspect import inspect
from hotblocks.cli.job_flags import JobCommand
from hotblocks.cli.terminal import inert, inert_output
from hotblocks.cli.tune import TuneCommand, tune
from hotblocks.errors import HotblocksError, is_out_of_memory

BAD_INPUT = 2
INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=JobCommand)(generate)
app.command(cls=TuneCommand)(tune)
app.command(cls=BenchCommand)(bench)
app.command(cls=ExportCommand)(export)
app.command()(explain)
# What follows the script is the script's own.
app.command(context_settings={"allow_interspersed_args": False})(inspect)
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hotblocks {version('hotblocks')}")
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Run any diffusers pipeline compiled."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # What a script prints under `inspect` is its own.
        with without_import_noise(), nullcontext() if words[:1] == ["inspect"] else inert_output():
            return app(words or ["--help"], prog_name="hotblocks", standalone_mode=False) or 0
    except HotblocksError as error:
        return _fail(str(error))
    except typer.TyperException as error:
        usage = getattr(getattr(error, "ctx", None), "command_path", "hotblocks")
        return _fail(f"{error.format_message().rstrip('.')}. See `{usage} --help`.")
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        if is_out_of_memory(error):
            return _fail(
                "Out of memory. Give the weights less with --memory, or use a smaller --batch or size, or --dtype bf16."
            )
        if message := refusal_by_model(error):
            return _fail(message)
        raise


def _fail(message: str) -> int:
    print("error:", inert(" ".join(message.splitlines())), file=sys.stderr)
    return BAD_INPUT
