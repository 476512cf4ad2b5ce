"""Following what the ranks print: whole lines, labelled by rank, and only so many of them."""

import re
import time
from dataclasses import dataclass

from hpcai_kit.base.units import counted
from hpcai_kit.records import RunRecord

MAX_LINES = 1000  # on screen, for the whole run; the files keep everything
MAX_COLUMNS = 2000
_CHUNK = 256 * 1024
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
# torch 2.8 prints the first for every new group. DDP prints the second for a setting that hk.train chose.
_NOISE = re.compile(rb"\[Gloo\] Rank \d+ is connected to |.{,80}find_unused_parameters=True was specified")
_USAGE, _HOLD_SECONDS = re.compile(r"\[rank \d+\] [Uu]sage: "), 5.0


def clean_line(raw: bytes) -> str:
    """A line as a terminal would leave it: a progress bar's last state, without escape codes."""
    text = _CONTROL.sub("", raw.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"))
    return text if len(text) <= MAX_COLUMNS else text[:MAX_COLUMNS] + " […]"


def last_lines(record: RunRecord, rank: int, count: int) -> list[str]:
    try:
        with record.rank_file(rank, "log").open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 16 * 1024))
            lines = [clean_line(raw) for raw in file.read().split(b"\n")]
    except FileNotFoundError:
        return []
    return [line for line in lines if line.strip()][-count:]


@dataclass
class _Place:
    offset: int = 0
    unfinished: bytes = b""
    shown: int = 0


class OutputTail:
    def __init__(self, record: RunRecord, limit: int = MAX_LINES) -> None:
        self._record = record
        self._places = [_Place() for _ in range(record.info.ranks)]
        # Each rank has its own share, so that one rank's flood does not silence the others.
        self._share = max(20, limit // record.info.ranks)
        self._held: list[str] = []
        self._held_since = 0.0

    def read(self, *, ended: bool = False) -> list[str]:
        """The lines finished since the last call; once the run has `ended`, the unfinished ones too."""
        lines = []
        for rank, place in enumerate(self._places):
            if place.shown > self._share:
                continue
            new = self._read_rank(rank, place, ended)
            room = self._share - place.shown
            place.shown += len(new)
            lines += [f"[rank {rank}] {clean_line(raw)}" for raw in new[:room]]
            if len(new) > room:
                cut = f"… cut after {counted(self._share, 'line')}; run.logs({rank}) has them all"
                lines.append(f"[rank {rank}] {cut}")
        return self._without_usage(lines, ended) if self._record.info.script else lines

    def _without_usage(self, lines: list[str], ended: bool) -> list[str]:
        """After a bad argument every rank prints the script's usage, and exits. The report says it once."""
        if not self._held and not any(_USAGE.match(line) for line in lines):
            return lines
        self._held_since = self._held_since if self._held else time.monotonic()
        self._held += lines
        if not ended and time.monotonic() - self._held_since < _HOLD_SECONDS:
            return []
        held, self._held, outcome = self._held, [], self._record.outcome
        return [] if outcome and outcome.cause == "exit" else held

    def _read_rank(self, rank: int, place: _Place, ended: bool) -> list[bytes]:
        lines: list[bytes] = []
        try:
            with self._record.rank_file(rank, "log").open("rb") as file:
                file.seek(place.offset)
                while len(lines) <= self._share and (data := file.read(_CHUNK)):
                    place.offset += len(data)
                    *whole, rest = (place.unfinished + data).split(b"\n")
                    lines += [line for line in whole if not _NOISE.match(line)]
                    # Keep only what could be shown of a line that never ends.
                    place.unfinished = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :][: 8 * MAX_COLUMNS]
        except FileNotFoundError:
            pass
        if ended and place.unfinished:
            lines.append(place.unfinished)
            place.unfinished = b""
        return lines
