"""A workspace is one learner's copy of the course: notebooks/, exercises/, solutions/ and the rest."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpcai_kit.base.errors import KitError, UsageError
from hpcai_kit.base.files import writing

FIRST_LESSON = Path("notebooks/00_setup.ipynb")
FOLDERS = ("notebooks", "exercises", "solutions", "slides", "docs", "examples", "sites", "recordings")
_PACKAGED = Path(__file__).resolve().with_name("material")  # where a wheel has the FOLDERS
_CHECKOUT = Path(__file__).resolve().parents[2]
_NOT_MATERIAL = ("runs", "__pycache__", "conftest.py")


class NoWorkspace(UsageError):
    """We are not in a copy of the course."""


def is_workspace(folder: Path) -> bool:
    return os.path.isfile(folder / FIRST_LESSON)  # False, not an error, where we may not look


def find_workspace() -> Path:
    """The workspace that we are in, or the only one in this folder, or else the kit's own checkout."""
    here = Path.cwd()
    if around := next(filter(is_workspace, (here, *here.parents)), None):
        return around
    inside = sorted(filter(is_workspace, here.glob("*/")))
    if len(inside) == 1:
        return inside[0]
    if is_workspace(_CHECKOUT):
        return _CHECKOUT
    if inside:
        names = ", ".join(folder.name for folder in inside)
        raise UsageError(f"{here} holds several copies of the course: {names}. Change to one of them.")
    raise NoWorkspace(f"There is no course in {here} or above it. `hpcai new DIR` makes a copy.")


@dataclass(frozen=True)
class Copied:
    """Paths within a workspace. The files in neither list were there already, unchanged."""

    added: list[Path] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)  # the learner's differ from ours


def _material(source: Path) -> Iterator[Path]:
    for folder in FOLDERS:
        for file in sorted((source / folder).rglob("*")):
            name = file.relative_to(source)
            if file.is_file() and not any(p.startswith(".") or p in _NOT_MATERIAL for p in name.parts):
                yield name


def _add(target: Path, content: bytes) -> None:
    """All of the file or none: half of one would pass for the learner's edit, and be kept for good."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with writing(target) as draft:
        draft.write_bytes(content)  # not a copy, which would be as read-only as a shared environment


def copy_course(workspace: Path) -> Copied:
    """Add the files that a workspace lacks, and change none that it has."""
    source = next(filter(is_workspace, (_PACKAGED, _CHECKOUT)), None)
    if source is None:
        raise KitError("This installation of hpcai-kit has lost its lessons. Install it again.")
    copied = Copied()
    for name in _material(source):
        target, content = workspace / name, (source / name).read_bytes()
        try:
            if not os.path.lexists(target):
                _add(target, content)
                copied.added.append(name)
            elif not target.is_file() or target.read_bytes() != content:
                copied.kept.append(name)
        except OSError as error:
            raise UsageError(f"Cannot copy the course to {target.parent}: {error.strerror}.") from None
    return copied


def select(folder: Path, suffix: str, names: Sequence[str] = ()) -> list[Path]:
    """The lessons' files in a folder. A name is a number ("03"), a stem or a path; no names means all."""
    files = sorted(folder.glob(f"[0-9][0-9]_*{suffix}"))
    chosen = []
    for name in names:
        matches = [file for file in files if Path(name).stem in (file.stem, file.stem[:2])]
        if not matches:
            known = ", ".join(file.stem for file in files) or "none"
            raise UsageError(f"{folder.name}/ has no lesson {name!r}. It has: {known}.")
        chosen += matches
    return chosen or files
