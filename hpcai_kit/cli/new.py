"""hpcai new: copy the course to a folder of the learner's own."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from hpcai_kit.base.units import counted


def new(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is not there.")]) -> None:
    """Copy the course to a folder of your own. Run again, it adds what is missing and overwrites nothing."""
    from hpcai_kit.course.workspace import copy_course

    folder = folder.expanduser()
    copied = copy_course(folder)
    print(f"Copied {counted(len(copied.added), 'file')} to {folder}.")
    if copied.kept:
        print(
            "These differ from the course's, and were kept. For a fresh one, rename yours and run this again."
        )
        print(*(f"  {name}" for name in copied.kept), sep="\n")
    print(f"To open it: cd {shlex.quote(str(folder))} && hpcai lab")
