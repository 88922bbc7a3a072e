"""`hotblocks generate`. Each input is checked as early as it can be: before importing, loading or denoising."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotblocks.cli.job_flags import job_flags, number, read_job
from hotblocks.cli.option_flags import with_flags_of
from hotblocks.cli.presets import is_pipeline_folder, print_presets, read_presets
from hotblocks.cli.ranks import Team
from hotblocks.tuning.settings_file import SettingsFile

if TYPE_CHECKING:
    from hotblocks.cli.job import Job
    from hotblocks.cli.progress import Display


@with_flags_of(job_flags)
def generate(
    config: Annotated[
        str | None,
        typer.Option("--config", "--config-path", metavar="FILE", help="Settings that `hotblocks tune` wrote."),
    ] = None,
    warmup: Annotated[int, number(0, 1000, "Untimed calls to make first.")] = 0,
    repeat: Annotated[int, number(1, 1000, "Timed calls, all with one seed. The last is saved.")] = 1,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print where the weights would live, and stop.")] = False,
    output: Annotated[
        str, typer.Option("--output", "-o", "--save-path", help="A folder, or a .png or .mp4 name.")
    ] = "outputs/",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")] = False,
    **flags: Any,
) -> None:
    """Make images or video with a diffusers pipeline, compiled.

    A flag that is left out takes the value in --config, or else the preset's, or else the pipeline's own default.
    """
    model = flags["model"]
    if model == "list" and not is_pipeline_folder(model):
        print_presets(as_json=as_json)
        return
    tuned = None if config is None else SettingsFile.read(config)
    job, lines = read_job(flags, tuned)
    job = replace(job, warmup=warmup, repeat=repeat)
    team = Team.joined(job.options.get("parallel"), has_prompts=bool(lines))
    lossy = [job.options.get(name) for name in ("step_cache", "quantize")]
    team.check_same(job.flags, lossy, lines, warmup, repeat, dry_run)

    with team.rank_0_printing():
        from hotblocks.cli.outputs import Destination
        from hotblocks.cli.progress import Display

        display = Display()
        for warning in team.warnings():
            display.warn(warning)
        if job.preset is None and model in read_presets():
            display.say(f"Using the folder {model} as it is. For the preset of that name, add --model-path {model}.")
        if dry_run:
            _print_plan(job, display, as_json=as_json)
            return
        destination, batch = None, job.flags["batch"] or 1
        if team.writes:
            destination = Destination.checked(output, batch, overwrite=overwrite, for_prompts=bool(lines))
        with display.catching_warnings(), job.loaded(destination, display) as run:
            for mismatch in tuned.mismatches(run.conditions(), job.options) if tuned else ():
                display.warn(mismatch)
            outcome = run.each(lines, destination, team) if lines else run.one(destination, team)
        if as_json:
            print(json.dumps({**outcome, "report": outcome["report"].to_dict()}))
        else:
            _print_outcome(outcome, repeat, display)


def _print_plan(job: Job, display: Display, *, as_json: bool) -> None:
    with display.catching_warnings():
        checkpoint, plan = job.plan(display)
    about = {"format_version": 1, "model": checkpoint.name, "preset": job.preset and job.preset.name}
    if as_json:
        print(json.dumps({**about, "memory": job.equivalent_memory(plan), "plan": plan.to_dict()}))
    else:
        print(plan, *job.equivalence_lines(plan), sep="\n")


def _print_outcome(outcome: dict[str, Any], repeat: int, display: Display) -> None:
    print(*outcome["files"], sep="\n")
    took = f"in {outcome['seconds']['generate']:.1f} s"
    if rows := outcome.get("prompts"):
        skipped = sum(row["skipped"] for row in rows)
        if skipped < len(rows):
            print(f"Generated {len(rows) - skipped} of {len(rows)} prompts {took} with seed {outcome['seed']}.")
        if skipped:
            print(f"Skipped {skipped} of {len(rows)} prompts, which were done already.")
    elif "settings" in outcome:
        mean = f" (the mean of {repeat} calls)" * (repeat > 1)
        print(f"Generated {took}{mean} with seed {outcome['settings']['seed']}.")
    report = outcome["report"]
    print(replace(report, notes=[note for note in report.notes if not display.has_said(note)]))
    for rank, other in list(enumerate(outcome.get("ranks", ())))[1:]:
        print(f"Rank {rank}: {other['compiles']} compiled, {other['cache_hits']} loaded from the store")
