"""`hpcai doctor`."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


def doctor(
    site: Annotated[
        str | None, typer.Option(help="local, slurm, pbs or a site file; by default the configured")
    ] = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Also try every strategy, and save recordings for the lessons")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="For the recordings; by default the course's recordings/")
    ] = None,
) -> None:
    """Check that the course will work on this machine or site, and say how to fix what will not."""
    from hpcai_kit.course.workspace import find_workspace
    from hpcai_kit.doctor.examine import examine

    failed = False
    for finding in examine(site, (out or find_workspace() / "recordings") if rehearse else None):
        failed |= finding.level == "fail"
        level = typer.style(f"{finding.level:<4}", fg=_COLOURS[finding.level], bold=True)
        first, _, rest = finding.detail.partition("\n")
        typer.echo(f"{level}  {finding.check:<16} {first}")
        for more in filter(None, (rest, finding.remedy and f"Remedy: {finding.remedy}")):
            typer.echo(textwrap.indent(more, " " * 6))
    raise typer.Exit(int(failed))
