"""What there is to say about a run at this moment, as plain text, for the widget and the terminal."""

import statistics
from collections import deque
from dataclasses import dataclass, field

from hpcai_kit.base.units import counted, format_duration
from hpcai_kit.launcher import Job
from hpcai_kit.records import Event, RunInfo

Table = list[list[str]]  # the first row names the columns
_MAX_ROWS = 16


def shape(info: RunInfo) -> str:
    """For example "8 ranks on 2 nodes, GPU, nccl"."""
    nodes = f" on {info.nodes} nodes" if info.nodes > 1 else ""
    nodes += f" of {info.ranks + info.fake_ranks}" if info.fake_ranks else ""
    parts = [counted(info.ranks, "rank") + nodes, "GPU" if info.device == "cuda" else "CPU", info.backend]
    return ", ".join(part for part in parts if part)


def maximum_cost(info: RunInfo) -> str:
    if info.scheduler in ("local", "held"):
        return ""
    if not info.time_limit:
        return "This job has no time limit, and so no limit to its cost."
    count, noun = (info.ranks, "GPU") if info.device == "cuda" else (info.nodes, "node")
    hours = count * info.time_limit * (1 + info.requeue) / 3600
    amount = f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"
    unit = f"{noun}-hour" + ("" if amount == "1" else "s")
    each = f"{counted(count, noun)} for {format_duration(info.time_limit)}"
    return f"At most {amount} {unit}: {each}{f', up to {1 + info.requeue} times' if info.requeue else ''}."


@dataclass
class _Rank:
    events_read: int = 0
    newest: dict[str, Event] = field(default_factory=dict)  # by kind
    speeds: deque[float] = field(default_factory=lambda: deque(maxlen=10))


@dataclass(frozen=True)
class Status:
    state: str
    headline: str
    notes: list[str]
    detail: str  # why it waits, where it stalls, or how it failed
    done: float | None  # the fraction of its steps
    ranks: Table


class StatusReader:
    """Reads only what is new each time, so that a long run costs no more to watch than a short one."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ranks = [_Rank() for _ in range(min(job.record.info.ranks, _MAX_ROWS))]

    def _row(self, number: int, rank: _Rank) -> dict[str, str]:
        for event in self._job.record.events(number, start=rank.events_read):
            rank.events_read += 1
            rank.newest[event["kind"]] = event
            if event["kind"] == "step" and event.get("samples") and event.get("step_s"):
                rank.speeds.append(event["samples"] / event["step_s"])
        started, step, memory = (rank.newest.get(kind, {}) for kind in ("started", "step", "memory"))
        row = {"rank": str(number)}
        if started:
            if self._job.record.info.scheduler != "local":
                row["host"] = started["host"]
            row |= {"device": started["device"], "threads": str(started["threads"])}
        if step.get("step") is not None:
            row["step"] = f"{step['step']}" + (f"/{step['steps']}" if step.get("steps") else "")
        if step.get("loss") is not None:
            row["loss"] = f"{step['loss']:.4g}"
        if rank.speeds:
            row["samples/s"] = f"{statistics.median(rank.speeds):,.1f}"
        if memory.get("peak_bytes"):
            row["peak memory"] = f"{memory['peak_bytes'] / 2**20:,.1f} MiB"
        return row

    def read(self) -> Status:
        job, info = self._job, self._job.record.info
        state, detail = job.status()
        rows = [self._row(number, rank) for number, rank in enumerate(self._ranks)]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        table = [columns, *([row.get(column, "") for column in columns] for row in rows)]
        if info.ranks > len(rows):
            table.append([f"and {info.ranks - len(rows)} more", *[""] * (len(columns) - 1)])
        step, phase = (self._ranks[0].newest.get(kind, {}) for kind in ("step", "phase"))
        done = step["step"] / step["steps"] if step.get("steps") else None
        headline = f"{info.name}: {shape(info)} · {format_duration(job.seconds)}"
        notes = list(info.notes)
        if outcome := job.record.outcome:
            state, detail = outcome.state, outcome.report
        else:
            headline += f" · {phase['text']}" if phase.get("text") else ""
            notes += filter(None, [maximum_cost(info)])
        return Status(state, headline, notes, detail, done, table if len(columns) > 1 else [])


def runs_table(jobs: list[Job]) -> Table:
    rows = [
        [job.id, job.record.info.name, job.state, shape(job.record.info), format_duration(job.seconds)]
        for job in jobs
    ]
    return [["id", "name", "state", "ranks", "time"], *rows]
