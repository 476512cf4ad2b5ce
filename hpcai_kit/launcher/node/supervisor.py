"""One run on one node: start its ranks, note how each one ends, and leave none behind."""

import math
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from hpcai_kit.base.errors import KitError
from hpcai_kit.base.files import write_json
from hpcai_kit.base.units import format_duration
from hpcai_kit.launcher.node import failures
from hpcai_kit.launcher.node.processes import Forker, Spawner
from hpcai_kit.launcher.node.rank_spec import RankSpec
from hpcai_kit.launcher.node.stalls import StallWatch
from hpcai_kit.records import Outcome, RunRecord


def _oom_kills() -> str:
    """Linux's count of the processes that it has killed for want of memory."""
    try:
        return Path("/proc/vmstat").read_text().partition("oom_kill ")[2].partition("\n")[0]
    except OSError:
        return ""


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS says the second of a group of zombies
        os.killpg(pid, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    """A process, its group, and any of its descendants that have left the group."""
    strays = []
    with suppress(psutil.Error):
        strays = psutil.Process(pid).children(recursive=True)
    _kill_group(pid)
    for stray in strays:
        with suppress(psutil.Error):
            stray.kill()


class Supervisor(ABC):
    """On the first node it is also the judge: it decides for all nodes when the run is over.

    So a failed or deadlocked job releases its nodes even when no kernel is watching.
    """

    def __init__(self, record: RunRecord, *, judges: bool) -> None:
        self.record, self.judges, self.began = record, judges, time.monotonic()
        self.deadline = time.time() + (record.info.time_limit or math.inf)
        self.job_ends = math.inf  # when the scheduler will take the nodes back
        # Is offered the outcome, and says whether the job has been requeued in its place.
        self.try_again: Callable[[Outcome], bool] = lambda _: False
        self._endings, self._stalls = failures.Endings(record), StallWatch(record)

    @abstractmethod
    def _start(self, env: dict[str, str]) -> None: ...

    def start(self, env: dict[str, str]) -> Self:
        if (deadline := min(self.deadline, self.job_ends)) < math.inf:
            env = {"HPCAI_DEADLINE": str(deadline), **env}  # so that a loop can save just before it
        try:
            if self.record.outcome is None:
                self._start(env)
                if self.judges:
                    self.record.note("running")
        except OSError as error:
            self.end(failures.from_os_error(self.record, error))
        except KitError as error:
            self.end(Outcome("failed", "lost", report=str(error)))
        return self

    def poll(self) -> bool:
        """Look once. False when the run is over and its ranks are gone."""
        try:
            self._look_at_ranks()
            outcome = self.record.outcome or (self._harness() if self.judges else None)
        except OSError as error:
            outcome = failures.from_os_error(self.record, error)
        if outcome and self.judges and self.try_again(outcome):
            self.judges = False  # the scheduler is about to end this process, ranks and all
            return True
        if outcome:
            self.end(outcome)
        return outcome is None

    def _look_at_ranks(self) -> None:  # noqa: B027 (only one that has ranks of its own need look)
        pass

    def _harness(self) -> Outcome | None:
        if outcome := self._endings.verdict() or self._stalls.verdict():
            return outcome
        if time.time() > self.deadline:
            limit = self.record.info.time_limit or 0
            report = (
                f"The run reached its time limit of {format_duration(limit)}.\n{self._stalls.whereabouts()}"
            )
            return Outcome("failed", "time_limit", report=report)
        return None

    def end(self, outcome: Outcome) -> None:
        with suppress(OSError):  # with the disk full and the spare room gone, nobody can be told
            self.record.end(outcome)


class RankSupervisor(Supervisor):
    """The parent of some ranks."""

    def __init__(self, record: RunRecord, ranks: range, starter: Forker | Spawner, *, judges: bool) -> None:
        super().__init__(record, judges=judges)
        self._ranks, self._starter, self._oom_kills = ranks, starter, _oom_kills()
        self._alive: dict[int, int] = {}  # process id -> rank

    def _start(self, env: dict[str, str]) -> None:
        for rank in self._ranks:
            self._alive[self._starter.start(RankSpec(str(self.record.folder), rank, env))] = rank

    def _look_at_ranks(self) -> None:
        for pid, rank in list(self._alive.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._alive[pid]
                _kill_group(pid)  # its DataLoader workers
                code, oom = os.waitstatus_to_exitcode(status), _oom_kills() != self._oom_kills
                ending = {"how": "exited", "time": time.time(), "code": code, "oom_kill": oom}
                write_json(self.record.rank_file(rank, "end.json"), ending, replace=False)

    def end(self, outcome: Outcome) -> None:
        """Ranks go first, so that their memory is free by the time the kernel hears of the end."""
        for pid in self._alive:  # looking for descendants takes time, and a rank that returned has tidied up
            (_kill_group if outcome.state == "finished" else kill_tree)(pid)
        for pid in self._alive:
            os.waitpid(pid, 0)
        self._alive.clear()
        super().end(outcome)
