"""A pipeline's bubble, read from one step's phases, sends and receives."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from hpcai_kit.records import Event

Span = tuple[float, float]  # seconds from the start of a rank's step
_PASSES, _MESSAGES = ("forward", "backward"), ("send", "recv")


@dataclass(frozen=True)
class StageStep:
    """What one rank did in one step of a pipeline."""

    before: int | None  # the rank that it gets activations from; None on the first stage
    microbatches: int  # that it received from there
    working: Span  # from its first forward pass to the end of its last backward pass
    waits: list[Span]  # in between, for a neighbouring stage

    @property
    def busy_s(self) -> float:
        return self.working[1] - self.working[0] - sum(end - start for start, end in self.waits)


def ideal_bubble(stages: int, microbatches: float) -> float:
    """The part of the time that a stage is idle, if all are equally fast and messages take no time."""
    return (stages - 1) / (microbatches + stages - 1)


def stage_steps(step: Sequence[Event]) -> list[StageStep]:
    """One for each rank's "step" event; none unless some rank's forward pass began with a receive."""
    if not all({phase for phase, _, _ in event.get("phases", [])} >= set(_PASSES) for event in step):
        return []
    found = [_stage_step(event) for event in step]
    has_both_ends = len({stage.before is None for stage in found}) == 2
    return found if has_both_ends else []


def _stage_step(event: Event) -> StageStep:
    passes = [(start, end) for phase, start, end in event["phases"] if phase in _PASSES]
    began, ended = passes[0][0], passes[-1][1]
    received = [call for call in event["collectives"] if call["op"] == "recv"]
    before = received[0]["peer"] if received and received[0]["start"] < began else None
    # Waiting for a collective, such as tensor parallelism's, is a part of the stage's own work.
    others = [(c["start"], c["end"] or c["start"]) for c in event["collectives"] if c["op"] not in _MESSAGES]
    waits = [
        (start, end)
        for phase, start, end in event["phases"]
        if phase == "communication" and began <= start < ended
        if not any(issued < end and start < finished for issued, finished in others)
    ]
    return StageStep(before, sum(call["peer"] == before for call in received), (began, ended), waits)


def bubble(stages: Sequence[StageStep]) -> float:
    """The first stage starts first and ends last, so its clock alone says how long the pipeline ran."""
    ran = fmean(stage.working[1] - stage.working[0] for stage in stages if stage.before is None)
    return max(0.0, 1 - fmean(stage.busy_s for stage in stages) / ran) if ran else 0.0


def depth(stages: Sequence[StageStep], rank: int) -> int:
    """How many stages come before this rank's."""
    chain = [rank]
    while (before := stages[chain[-1]].before) is not None and before < len(stages) and before not in chain:
        chain.append(before)
    return len(chain) - 1
