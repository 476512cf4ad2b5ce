"""Sizes and times as people write them."""

import math
import re
from collections.abc import Sequence

from hpcai_kit.base.errors import UsageError

_BINARY = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_SECONDS = {"µs": 1e-6, "ms": 1e-3, "s": 1.0}
_WITH_UNITS = re.compile(
    r"(\d+(?:\.\d+)?)\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)(?![a-z])\s*"
)
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")


def _unit(value: float, units: dict[str, int] | dict[str, float]) -> tuple[str, float]:
    fitting = [(name, size) for name, size in units.items() if size <= value]
    return fitting[-1] if fitting else next(iter(units.items()))


def byte_unit(size: float) -> tuple[str, float]:
    """The largest unit of which `size` is at least one, and that unit in bytes."""
    return _unit(size, _BINARY)


def time_unit(seconds: float) -> tuple[str, float]:
    return _unit(seconds, _SECONDS)


def number(value: float) -> str:
    """Three figures, and never an exponent for a large value."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def format_bytes(size: float) -> str:
    unit, scale = byte_unit(size)
    return f"{number(size / scale)} {unit}"


def format_seconds(seconds: float) -> str:
    unit, scale = time_unit(seconds)
    return f"{number(seconds / scale)} {unit}"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "min"), (0 if hours else rest, "s")]
    return " ".join(f"{n} {unit}" for n, unit in parts if n)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_ranks(ranks: Sequence[int], noun: str = "rank") -> str:
    """[0, 2, 3, 4] is "ranks 0, 2-4"."""
    spans: list[list[int]] = []
    for rank in sorted(ranks):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    listed = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
    return f"{noun}{'' if len(ranks) == 1 else 's'} {listed}"


def parse_time(value: str | int) -> int:
    """Seconds from "10m", "1h30m" or one of Slurm's forms, where a bare number is minutes. 0 is no limit."""
    text = str(value).strip().lower()
    if text in ("infinite", "unlimited"):
        return 0
    if len(text) < 40 and (slurm := _SLURM_TIME.fullmatch(text)):
        parts = [int(part) for part in slurm[2].split(":")]
        # After days, or with three parts, the first is hours: 1-12 is a day and a half, 1:30 is 90 seconds.
        scales = (3600, 60, 1) if slurm[1] or len(parts) == 3 else (60, 1)
        return int(slurm[1] or 0) * 86400 + sum(n * scale for n, scale in zip(parts, scales, strict=False))
    if 0 < len(text) < 40 and not _WITH_UNITS.sub("", text):
        return math.ceil(sum(float(n) * _UNIT_SECONDS[unit[0]] for n, unit in _WITH_UNITS.findall(text)))
    raise UsageError(f'{value!r} is not a time. Write "90s", "10m", "1h30m", or as Slurm does: "1:30:00".')


def _bytes_in(text: str, bare: int, per_gb: int) -> float:
    """NaN if it is no size. `bare` is a plain number's unit. "GB" has the base `per_gb`, and "G" 1024."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib?|b)?|(b))?", text.strip().lower())
    if not match:
        return math.nan
    base = per_gb if match[3] == "b" else 1024
    return float(match[1]) * float(base ** " kmgt".index(match[2]) if match[2] else 1 if match[4] else bare)


def parse_bytes(size: float | str) -> int:
    """A number of bytes, or text such as "200MiB", "1.5 GB" or "16G"."""
    is_number = isinstance(size, int | float) and not isinstance(size, bool)
    value = float(size) if is_number else _bytes_in(str(size), bare=1, per_gb=1000)
    if not 1 <= value < math.inf:
        raise UsageError(f'{size!r} is not an amount of memory. Give bytes, or text such as "200MiB".')
    return int(value)


def parse_memory(value: str | int) -> int:
    """MiB, by Slurm's rules: every unit is binary, and a bare number is MiB."""
    if math.isnan(size := _bytes_in(str(value), bare=2**20, per_gb=1024)):
        raise UsageError(f'{value!r} is not an amount of memory. Write "16G" or "500M".')
    return math.ceil(size / 2**20)
