"""The kernel's handle on a run. It keeps no state of its own: all of it is read from the run folder."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from hpcai_kit.base.errors import KitError, UsageError
from hpcai_kit.base.units import format_ranks
from hpcai_kit.launcher import schedulers, shipping
from hpcai_kit.launcher.unpickling import Unpickler
from hpcai_kit.records import Outcome, RunRecord, pause_after


class RunFailed(KitError):
    """A run did not finish. The message is its report.

    Attributes:
        run: the run, whose logs and summary can still be read.
        rank: the rank that failed first, or None.
        cause: such as "exception" or "deadlock". docs/launching.md lists them.
        outcome: all that is known of how it ended.
    """

    def __init__(self, run: "Job", outcome: Outcome) -> None:
        super().__init__(outcome.report)
        self.run, self.rank, self.cause = run, outcome.rank, outcome.cause or outcome.state
        self.outcome = outcome

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFailed, (self.run, self.outcome)


class Job:
    def __init__(self, record: RunRecord) -> None:
        self.record = record

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def folder(self) -> Path:
        return self.record.folder

    def status(self, waiting: bool = False) -> tuple[str, str]:
        """The state, and in plain words what the run is waiting for, if anything."""
        if (outcome := self.record.outcome) is None:
            queued_for = schedulers.of(self.record).check(self.record, waiting)  # notes a job that is gone
            if (outcome := self.record.outcome) is None:
                if queued_for:
                    return "queued", queued_for
                if not self.record.last(None, "running"):
                    return "starting", "loading PyTorch"
                stall = self.record.last(None, "stall")
                return "running", stall["report"] if stall else ""
        return outcome.state, ""

    @property
    def state(self) -> str:
        """One of queued, starting, running, finished, failed and cancelled."""
        return self.status()[0]

    @property
    def seconds(self) -> float:
        """Since it was submitted, until it ended."""
        outcome = self.record.outcome
        return max(0.0, (outcome.ended if outcome else time.time()) - self.record.info.created)

    @property
    def script(self) -> str | None:
        """The batch script, if a scheduler was given one."""
        return schedulers.of(self.record).script(self.record)

    def watch(self) -> Iterator[tuple[str, str]]:
        """Yield the status, again and again, until the run has ended."""
        began = time.monotonic()
        while (status := self.status(waiting=True))[0] in ("queued", "starting", "running"):
            yield status
            time.sleep(pause_after(began, self.record.info.ranks))

    def wait(self) -> Self:
        """Wait for the end. Raises `RunFailed` unless every rank returned."""
        for _ in self.watch():
            pass
        self._raise_unless_finished()
        return self

    def _raise_unless_finished(self) -> None:
        state, outcome = self.state, self.record.outcome
        if outcome is None:
            raise KitError(f"The run is {state} and has no results yet: use run.wait().results.")
        if state != "finished":
            raise RunFailed(self, outcome)

    def cancel(self) -> None:
        """End the run and release its nodes. A run that has ended stays as it is."""
        if self.record.outcome is None:
            stall = self.record.last(None, "stall") or {"report": ""}
            self.record.end(Outcome("cancelled", report=f"The run was cancelled. {stall['report']}".strip()))
            schedulers.of(self.record).cancel(self.record)

    @cached_property
    def results(self) -> list[Any]:
        """What each rank returned, in rank order."""
        self._raise_unless_finished()
        if self.record.info.script:
            return [None] * self.record.info.ranks
        return [self._result(rank) for rank in range(self.record.info.ranks)]

    def _result(self, rank: int) -> Any:
        try:
            self.record.rank_files()  # a fresh listing, so that a network file system shows the file
            with shipping.open_own_pickle(
                self.record.rank_file(rank, "pkl"), self.record.info.python
            ) as file:
                return Unpickler(file).load()
        except (OSError, EOFError, ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise KitError(f"Cannot load the result of rank {rank}: {error}") from error

    def logs(self, rank: int = 0) -> str:
        """All that a rank has printed."""
        ranks = list(range(self.record.info.ranks))
        if rank not in ranks:
            raise UsageError(f"There is no rank {rank!r}: this run has {format_ranks(ranks)}.")
        file = self.record.rank_file(rank, "log")
        return file.read_text(errors="replace") if file.exists() else ""


@contextmanager
def without_traceback() -> Iterator[None]:
    """Running out of memory, or a refusal inside a rank, is no bug: where it was raised does not matter."""
    try:
        yield
    except RunFailed as failure:
        if failure.cause != "out_of_memory" and failure.outcome.error_type != UsageError.__name__:
            raise
        raise KitError(failure.outcome.brief or str(failure)) from None
