"""Reading and checking a site file."""

import difflib
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.files import require_format
from hpcai_kit.base.text_files import read_text
from hpcai_kit.base.units import parse_memory, parse_time

FORMAT = 1
SCHEDULERS = {"local": "local", "slurm": "batch.slurm", "pbs": "batch.pbs"}  # and their modules in launcher/


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise UsageError(f"expected text in quotes, not {value!r}")
    if re.search(r"[\x00-\x1f\x7f]", str(value)):
        raise UsageError(f"{value!r} holds a line break or another control character")
    return str(value)


def _name(value: Any) -> str | None:
    return _text(value).strip() or None


def _count(value: Any) -> int:
    if not re.fullmatch(r"\s*[1-9][0-9]{0,8}\s*", str(value)):
        raise UsageError(f"expected a whole number of at least 1, not {value!r}")
    return int(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"expected true or false, without quotes, not {value!r}")
    return value


def _one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        choice = str(value).strip().lower().replace("_", "-")
        if choice not in choices:
            raise UsageError(f"{value!r} is not one of {', '.join(map(repr, choices))}")
        return choice

    return check


def _lines(value: Any) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise UsageError("expected a list of lines, each in quotes")
    return lines


def _table(names: str, read: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    def check(table: Any) -> dict[str, Any]:
        if not isinstance(table, dict):
            raise UsageError("expected a table of names and values")
        for name in table:
            if not re.fullmatch(names, name):
                raise UsageError(f"{name!r} is not a valid name")
            if name in _KEYS:  # in TOML, every line below a [table] heading belongs to that table
                raise UsageError(f"`{name}` is a key of the site itself: move it above the first [table]")
        return {name: read(value) for name, value in table.items()}

    return check


_KEYS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["name", "account", "partition", "reservation", "qos", "gpu_type"], _name),
    **dict.fromkeys(["python", "interface", "runs", "mpi", "container", "container_runtime"], _name),
    **dict.fromkeys(
        ["format", "nodes", "ranks_per_node", "cores_per_rank", "max_nodes", "max_ranks"], _count
    ),
    "scheduler": _one_of(*SCHEDULERS),
    "gpus": _one_of("gres", "gpus-per-node", "ngpus", "none"),
    "memory_per_rank": parse_memory,
    "time": parse_time,
    "reserve_time": parse_time,
    "max_time": parse_time,
    "setup": _lines,
    "container_binds": lambda value: [_text(line) for line in _lines(value)],
    "env": _table(r"[A-Za-z_][A-Za-z0-9_]*", _text),
    "options": _table(r"[a-z][a-z0-9_-]*", lambda value: value if isinstance(value, bool) else _text(value)),
    "local_launch": _flag,
}


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Use straight quotes, not curly ones." if re.search("[“”‘’]", text) else ""
        raise UsageError(f"it is not valid TOML: {error}. Text and times need quotes.{hint}") from None


def check(stored: dict[str, Any]) -> dict[str, Any]:
    if isinstance(stored.get("format"), int):
        require_format(stored["format"], FORMAT, "it")
    values: dict[str, Any] = {}
    for written, value in stored.items():
        key = written.lower().replace("-", "_")
        if key not in _KEYS:
            close = difflib.get_close_matches(key, _KEYS, n=1, cutoff=0.5)
            hint = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(sorted(_KEYS))}."
            raise UsageError(f"there is no key `{written}`. {hint}")
        if key in values:
            raise UsageError(f"`{key}` is given twice")
        try:
            values[key] = _KEYS[key](value)
        except UsageError as error:
            raise UsageError(f"`{written}`: {error}") from None
    if "scheduler" not in values:
        raise UsageError('it names no scheduler. Add the line: scheduler = "slurm"')
    return {key: value for key, value in values.items() if key != "format" and value is not None}


def read_site_file(path: Path) -> dict[str, Any]:
    """The file's values, checked and converted for `Site`."""
    text = read_text(path)
    try:
        return check(_parse(text))
    except UsageError as error:
        raise UsageError(f"Cannot use the site file {path}: {error}") from None
