"""hpcai new: copy the course to a folder of the learner's own."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from hpcai_kit.base.units import counted


def new(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is not there.")]) -> None:
    """Copy the course to a folder of your own. Run again, it updates the copy and keeps your work."""
    from hpcai_kit.course.copying import copy_course

    folder = folder.expanduser()
    copied = copy_course(folder)
    print(f"Copied {counted(len(copied.added), 'file')} to {folder}.")
    if copied.updated:
        print(f"Updated {counted(len(copied.updated), 'file')}. Your answers and progress are kept.")
    if copied.backup:
        print(f"Your earlier versions are in {copied.backup}.")
    if copied.kept:
        print(
            "These differ from the course's, and were kept. For a fresh one, rename yours and run this again."
        )
        print(*(f"  {name}" for name in copied.kept), sep="\n")
    print(f"To open it: cd {shlex.quote(str(folder))} && hpcai lab")
