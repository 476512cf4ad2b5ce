"""Reading and writing files that another process may be writing, or was killed while writing."""

import json
import math
import operator
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hpcai_kit.base.errors import UsageError

Event = dict[str, Any]  # one line of a JSON Lines file; `kind` says which other keys it has


def pause_after(began: float, files: int = 1) -> float:
    """How long to sleep between looks at files: briefly at first, and never a large share of the wait."""
    longest = 0.1 * max(1, files / 64)  # a file server is shared, so many files are looked at less often
    return min(longest, 0.002 + (time.monotonic() - began) / 40)


def open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


@contextmanager
def writing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Gives a file to write, which then becomes `path` in one move. So a reader sees all of it or none.

    Without `overwrite`, the first writer wins.
    """
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield draft
        if not overwrite:
            with suppress(OSError):  # it exists, or this file system has no hard links
                os.link(draft, path)  # unlike a rename, a link never overwrites
        if overwrite or not path.exists():
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, data: bytes | list[Any], *, replace: bool = True) -> None:
    """Write a file that only its owner can read."""
    with writing(path, overwrite=replace) as draft, open(open_private(draft, os.O_WRONLY), "wb") as file:
        file.writelines([data] if isinstance(data, bytes) else data)


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def to_json(value: Any) -> str:
    """Standard JSON, which has no NaN or infinity: those become null."""
    try:
        return json.dumps(value, allow_nan=False, default=operator.index)  # NumPy's integers
    except ValueError:
        return json.dumps(_finite(value), default=operator.index)


def write_json(path: Path, value: Any, *, replace: bool = True) -> None:
    write_whole(path, to_json(value).encode(), replace=replace)


def read_json(path: Path) -> Any:
    """The file's value, or None if it is not there, or not whole."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def require_format(version: Any, newest: int, what: object) -> None:
    """Refuse what a later release wrote. `what` names the file in the message."""
    if version not in range(newest + 1):
        raise UsageError(
            f"{what} has format {version!r:.20}, and this hpcai-kit reads up to {newest}. "
            "Upgrade hpcai-kit to open it."
        )


def append_event(path: Path, *events: Event) -> None:
    with open(open_private(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write("".join(to_json(event) + "\n" for event in events).encode())


class EventTail:
    """Follows a JSON Lines file. A last line without its newline is still being written, so it waits."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def read(self) -> list[Event]:
        """The events written since the last call."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        events = []
        for line in whole.splitlines():
            try:
                event = json.loads(line)
            except ValueError:  # torn by a kill or a full disk; the lines around it are still good
                continue
            if isinstance(event, dict) and "kind" in event:
                events.append(event)
        return events
