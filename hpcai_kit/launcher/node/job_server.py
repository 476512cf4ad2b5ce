"""The node server inside a scheduler's job: one on each node, for a single run or for a reservation."""

import math
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from hpcai_kit.base.errors import KitError
from hpcai_kit.base.files import EventTail, read_json
from hpcai_kit.base.units import format_duration
from hpcai_kit.launcher import schedulers
from hpcai_kit.launcher.node.mpi_step import supervisor_for
from hpcai_kit.launcher.node.processes import Forker, Spawner, make_starter
from hpcai_kit.launcher.node.supervisor import Supervisor
from hpcai_kit.records import Outcome, RunInfo, RunRecord, pause_after

_FOLDER_DELAY = 10.0
_ABANDONED_AFTER = 60.0  # seconds without a new lease from the kernel


class InJob(ABC):
    """What the node server asks of its scheduler, from inside a job."""

    @abstractmethod
    def attempt(self) -> str:
        """A mark that is the same on each node, and new each time that the job starts."""

    @abstractmethod
    def seconds_left(self) -> int | None: ...

    @abstractmethod
    def requeue(self, record: RunRecord) -> bool:
        """Release the nodes and queue again. False if the scheduler will not have it."""

    @abstractmethod
    def mpi_command(self, info: RunInfo) -> list[str]:
        """Starts a program once for each rank, as one MPI world."""


def serve_job(folder: str) -> None:
    import submitit

    node = submitit.JobEnvironment().node
    # submitit ignores SIGTERM, which makes a cancelled job linger; and on SIGUSR2 it would requeue.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    record = RunRecord(Path(folder))
    scheduler = cast(InJob, schedulers.of(record))
    if node == 0:
        _begin_attempt(record, scheduler)
    starter = make_starter()
    while (allocated := record.last(None, "allocated") or {}).get("attempt") != scheduler.attempt():
        time.sleep(0.05)
    server = _Node(node, scheduler, starter, allocated["ends"] or math.inf)

    def try_again(outcome: Outcome) -> bool:
        attempts = len(record.events(None, "allocated"))
        if outcome.cause not in ("time_limit", "node_lost") or attempts > record.info.requeue:
            return False
        record.note("requeued", cause=outcome.cause)
        return scheduler.requeue(record)

    try:
        if record.info.idle_limit is None:
            supervisor = server.supervisor(record)
            supervisor.deadline = allocated["deadline"] or supervisor.deadline
            supervisor.try_again = try_again
            _run(supervisor, lambda: True)
        else:
            _hold(record, server)
    finally:
        server.starter.close()


@dataclass(frozen=True)
class _Node:
    number: int
    scheduler: InJob
    starter: Forker | Spawner
    job_ends: float

    def supervisor(self, record: RunRecord) -> Supervisor:
        info, first = record.info, self.number * record.info.ranks_per_node
        ranks = range(first, min(first + info.ranks_per_node, info.ranks))  # none, on a spare node
        supervisor = supervisor_for(record, ranks, self.starter, partial(self.scheduler.mpi_command, info))
        supervisor.job_ends = self.job_ends
        return supervisor


def _begin_attempt(record: RunRecord, scheduler: InJob) -> None:
    """A requeued job keeps its output and events. The rest would be taken for news of the new ranks."""
    for name in record.rank_files():
        if not name.endswith((".log", ".jsonl")):
            (record.folder / "ranks" / name).unlink(missing_ok=True)
    if record.last(None, "stall"):
        record.note("stall", report="")
    # The scheduler's clock began before this process did, with the prolog and the site's set-up lines.
    left, deadline = scheduler.seconds_left(), None
    ends = left and time.time() + left
    if record.info.requeue and (limit := record.info.time_limit):
        # A job can only requeue itself while it still runs, so it stops a little before its limit.
        left = left or limit
        deadline = time.time() + min(limit, left - min(30, left / 10))
    record.note("allocated", attempt=scheduler.attempt(), deadline=deadline, ends=ends)


def _run(supervisor: Supervisor, wanted: Callable[[], bool]) -> None:
    supervisor.start(dict(os.environ))
    while supervisor.poll():
        if not wanted():
            supervisor.end(Outcome("cancelled", report="The reservation ended before this run did."))
            return
        time.sleep(pause_after(supervisor.began, supervisor.record.info.ranks))


def _open_when_visible(folder: Path) -> RunRecord | None:
    """A shared file system may show the request before it shows the run."""
    began = time.monotonic()
    while time.monotonic() - began < _FOLDER_DELAY:
        with suppress(KitError, OSError):
            os.listdir(folder.parent)  # makes it look again
            return RunRecord(folder)
        time.sleep(pause_after(began))
    return None


def _hold(reservation: RunRecord, node: _Node) -> None:
    """Take the kernel's runs one at a time, until the nodes are released, left idle or abandoned."""
    requests = EventTail(reservation.folder / "requests.jsonl")
    lease, renewed, used = None, time.monotonic(), time.monotonic()
    abandoned_after = float(os.environ.get("HPCAI_ABANDONED_AFTER", _ABANDONED_AFTER))
    idle_limit = reservation.info.idle_limit

    def wanted() -> bool:
        nonlocal lease, renewed
        if (newest := read_json(reservation.folder / "lease.json")) != lease:
            lease, renewed = newest, time.monotonic()  # our own clock: the kernel's may differ
        if node.number == 0 and time.monotonic() - renewed > abandoned_after:
            reservation.end(Outcome("finished", report="The nodes were released: their kernel has ended."))
        return reservation.outcome is None

    if node.number == 0:
        reservation.note("running")
    while wanted():
        for request in requests.read():
            if record := _open_when_visible(Path(request["folder"])):
                _run(node.supervisor(record), wanted)
            else:
                reservation.note("unseen", folder=request["folder"])
            node.starter.rest()
            used = time.monotonic()
        if node.number == 0 and idle_limit and time.monotonic() - used > idle_limit:
            report = f"The nodes were released after {format_duration(idle_limit)} without a launch."
            reservation.end(Outcome("finished", report=report))
        time.sleep(max(0.02, pause_after(used)))
