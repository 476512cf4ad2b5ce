"""A folder of checkpoints, in which a kill at any moment leaves every finished one whole.

A checkpoint is written under one name and then renamed, and renamed again before it is deleted. A rename
happens all at once, so a folder named `step-…` is always complete.
"""

import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from hpcai_kit.base.errors import DiskFull, UsageError
from hpcai_kit.base.files import read_json, require_format
from hpcai_kit.records import to_json

FORMAT = 2
MANIFEST, EXTRA_STATE, UNFINISHED = "checkpoint.json", "extra_state.pt", ".unfinished"
_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Manifest:
    """All of a checkpoint that is not a tensor."""

    steps_done: int
    ranks: int
    fixed: dict[str, Any]  # what a run must share with this one to go on from it
    learning_rate: dict[str, Any]  # the schedule, of which `steps_done` is the only state
    scaler: dict[str, Any]
    loss: list[float | None]  # of every step so far
    files: dict[str, int]  # their sizes, to notice a copy that was cut short
    # Since format 2: the fingerprint of the "data", and the weights that the run was told to "load".
    origin: dict[str, Any]


def finished(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def read_manifest(checkpoint: Path) -> Manifest:
    def damaged(why: str) -> UsageError:
        return UsageError(
            f"The checkpoint {checkpoint} is damaged: {why}. Move it away to go on from the one before."
        )

    stored = read_json(checkpoint / MANIFEST) if (checkpoint / MANIFEST).is_file() else None
    if not isinstance(stored, dict) or "format" not in stored:
        raise damaged(f"it has no readable {MANIFEST}, or hk.train did not write it")
    require_format(stored["format"], FORMAT, checkpoint)
    stored.setdefault("origin", {})
    for field in fields(Manifest):
        if not isinstance(stored.get(field.name), get_origin(field.type) or field.type):  # type: ignore[arg-type]
            raise damaged(f"{MANIFEST} has no proper {field.name}")
    manifest = Manifest(**{field.name: stored[field.name] for field in fields(Manifest)})
    if manifest.steps_done != len(manifest.loss):
        raise damaged(f"it has {manifest.steps_done} steps, but {len(manifest.loss)} losses")
    for name, size in manifest.files.items():
        if not (checkpoint / name).is_file() or (checkpoint / name).stat().st_size != size:
            raise damaged(f"{name} is missing, or not of its full size")
    _require_own(checkpoint)
    return manifest


def _require_own(checkpoint: Path) -> None:
    """A checkpoint holds pickles, and loading a pickle runs code."""
    if os.environ.get("HPCAI_TRUST_CHECKPOINTS") == "1":
        return
    if any(path.stat().st_uid != os.getuid() for path in (checkpoint, *checkpoint.iterdir())):
        raise UsageError(
            f"{checkpoint} belongs to another user, and loading it could run their code. Ask them for a file "
            "from hk.export, which is safe to load. If you trust them, set HPCAI_TRUST_CHECKPOINTS=1."
        )


@contextmanager
def reporting_a_full_disk(folder: Path) -> Iterator[None]:
    """torch reports a full disk as "unexpected pos". So after any error, see whether there is room."""
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) not in _FULL and _has_room(folder):
            raise
        raise DiskFull(f"The disk or quota that holds {folder} is full, so the save failed.") from None


def _has_room(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(2**20))
            os.fsync(file.fileno())
    except OSError as error:
        return error.errno not in _FULL
    return True


def begin(folder: Path) -> None:
    """Clear away what a killed save left, so that the ranks can write to `folder / UNFINISHED`."""
    if (folder / UNFINISHED).exists():
        shutil.rmtree(folder / UNFINISHED)
    (folder / UNFINISHED).mkdir()


def finish(folder: Path, manifest: Manifest, keep: int) -> None:
    """Once every rank's files are on disk: publish them, and only then delete the oldest."""
    draft = folder / UNFINISHED
    (draft / MANIFEST).write_text(to_json({"format": FORMAT, **asdict(manifest)}))
    _to_disk(draft / MANIFEST)
    _to_disk(draft)
    draft.rename(folder / f"step-{manifest.steps_done:09}")
    _to_disk(folder)
    for old in finished(folder)[:-keep]:
        shutil.rmtree(old.rename(draft))


def _to_disk(path: Path) -> None:
    """A node that loses power loses what was only in its cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Two runs in one folder would delete each other's checkpoints. The lock ends with this process."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            # After a requeue the holder is this job's own earlier self, on a node that has died.
            if not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
                raise UsageError(f"Another run is saving to {folder}. Give each its own folder.") from None
        except OSError:  # this file system has no locks
            pass
        yield
