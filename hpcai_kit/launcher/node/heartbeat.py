"""A thread in each rank that writes, twice a second, where the rank is and what it waits for."""

import itertools
import os
import signal
import threading
import time
from contextlib import suppress

from hpcai_kit.base.files import write_json
from hpcai_kit.launcher.node import tracebacks
from hpcai_kit.measure.torch_private.flight_recorder import (
    collective_counts,
    group_count,
    has_short_timeout,
    recent_collectives,
)
from hpcai_kit.measure.torch_private.messages import Messages
from hpcai_kit.records import Event, RunRecord, emit

_BEAT = 0.4


class Heartbeat:
    def __init__(self, record: RunRecord, rank: int) -> None:
        self.returned = False
        self._record, self._rank, self._server = record, rank, os.getppid()
        self._main = threading.get_ident()
        self._messages, self._met = Messages(), False
        self._counts: tuple[int, int] | None = None
        self._groups = self._output = 0
        self._collectives: tuple[list[Event], dict[str, int]] | None = None
        threading.Thread(target=self._beat, name="hpcai-heartbeat", daemon=True).start()

    def _beat(self) -> None:
        for beat in itertools.count():
            time.sleep(_BEAT)
            if os.getppid() != self._server:  # nobody is left to end this rank
                os.killpg(0, signal.SIGKILL)
            # The main thread may be changing what we read, or the disk may be full: the next beat will do.
            with suppress(OSError, RuntimeError, KeyError):
                write_json(
                    self._record.rank_file(self._rank, "heartbeat.json"), {"beat": beat, **self._take()}
                )

    def _may_go_on(self, waiting: dict[int, Event | None]) -> bool:
        """Whether anything but another rank could end this rank's wait, or act in its place."""
        others = [
            t for t in threading.enumerate() if t.ident != self._main and t.ident and t.ident not in waiting
        ]
        alarm_is_set = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        has_timeout = self._messages.uses_timeouts or has_short_timeout()
        return (
            alarm_is_set
            or has_timeout
            or not all(tracebacks.never_communicates(t.ident or 0) for t in others)
        )

    def _take(self) -> Event:
        messages, returned = self._messages, self.returned
        counts, waits = collective_counts(), messages.finished
        groups = group_count()  # what was read before a group existed says nothing about it
        if counts != self._counts or groups > self._groups:
            self._counts, self._collectives = counts, None
        elif self._collectives is None:  # reading the recorder takes milliseconds: only when nothing moves
            self._collectives = recent_collectives()
        self._groups = groups
        pending, called = self._collectives or ([], {})
        waiting, posted = dict(messages.waiting), dict(messages.posted)
        place = tracebacks.locate(self._main)
        if not self._met and (counts[0] or (place["inside"] and place["where"])):
            self._met = True
            emit("first_collective")  # after a slow start, this tells which rank the others waited for
        if (counts, waits) != (collective_counts(), messages.finished):  # it moved while we looked
            pending, called, waiting = [], {}, {}
        events, output = (self._record.rank_file(self._rank, end).stat().st_size for end in ("jsonl", "log"))
        # What a waiting rank prints comes from another thread or program, and is no progress.
        self._output = self._output if self._main in waiting or place["inside"] or pending else output
        return {
            "progress": [counts[1], waits, returned, events, self._output],
            "may_go_on": not returned and self._may_go_on(waiting),
            "returned": returned,
            "still": self._collectives is not None,
            "blocked": self._main in waiting,
            "pending": pending,
            "called": called,
            "message": waiting.get(self._main),
            "posted": posted,
            "any_source": messages.any_source,
            **place,
        }
