"""The bubble, read from steps whose times are known."""

import pytest

from hpcai_kit.course import schedules
from hpcai_kit.measure.summarize import summarize_events


def step_of(stage, done, stages, all_reduce):
    """A schedule played on paper, as a Meter would record it. A pass may end with an all-reduce."""
    phases, calls, now = [], [], 0
    for (kind, _), end in done.items():
        start, way = end - schedules.COST[kind], 1 if kind == "F" else -1
        if 0 <= stage - way < stages:
            calls.append({"op": "recv", "bytes": 4, "peer": stage - way, "start": now, "end": start})
        phases += [["communication", now, start], ["forward" if kind == "F" else "backward", start, end]]
        if all_reduce:
            phases[-1:] = [[phases[-1][0], start, end - 0.5], ["communication", end - 0.5, end - 0.1]]
            phases.append([phases[-2][0], end - 0.1, end])
            calls.append({"op": "all_reduce", "bytes": 4, "peer": None, "start": end - 0.5, "end": end - 0.1})
        now = end
    values = {"kind": "step", "step": 1, "rank": stage, "timed": True, "step_s": now, "phase_s": {}}
    return values | {"phases": phases, "collectives": calls}


@pytest.mark.parametrize("all_reduce", [False, True])
@pytest.mark.parametrize("schedule", [schedules.gpipe, schedules.one_f_one_b])
@pytest.mark.parametrize(("p", "m"), [(2, 1), (4, 8), (3, 5)])
def test_an_ideal_pipeline_measures_the_formula(p, m, schedule, all_reduce):
    ends = schedules.play([schedule(stage, p, m) for stage in range(p)])
    found = summarize_events([[step_of(stage, done, p, all_reduce)] for stage, done in enumerate(ends)])
    ideal = (p - 1) / (m + p - 1)
    expected = {"stages": p, "microbatches": m, "bubble": ideal, "ideal_bubble": ideal}
    assert found.pipeline == pytest.approx(expected)


def test_a_ring_after_the_backward_pass_is_no_pipeline():
    phases = [["forward", 0, 1], ["backward", 1, 3], ["communication", 3, 4]]
    step = {"kind": "step", "step": 1, "timed": True, "step_s": 4, "phase_s": {}, "phases": phases}
    ring = [[{"op": "recv", "bytes": 4, "peer": peer, "start": 3, "end": 4}] for peer in (1, 0)]
    assert summarize_events([[step | {"collectives": calls}] for calls in ring]).pipeline is None
