"""From the events that a Meter writes on each rank to one Summary. docs/measuring.md lists the events."""

from collections.abc import Sequence
from dataclasses import fields, replace
from statistics import fmean, median, median_low, quantiles
from typing import Any

from hpcai_kit.base.errors import KitError
from hpcai_kit.measure import pipeline
from hpcai_kit.measure.summary import PHASES, Summary, source_of
from hpcai_kit.records import Event, RunRecord

Step = Sequence[Event]  # one step: each rank's "step" event, in rank order


def summarize(record: RunRecord) -> Summary:
    """The summary of a run; of its last Meter, if it used several."""
    return summaries(record)[-1]


def summaries(record: RunRecord) -> list[Summary]:
    """One summary for each Meter of a run, in the order they were made."""
    info, outcome = record.info, record.outcome
    ran_out = outcome is not None and outcome.cause == "out_of_memory"
    by_rank = [_split_by_meter(record.events(rank)) for rank in range(info.ranks)]
    count = max(len(meters) for meters in by_rank)
    known = {"label": info.name, "device": info.device, "ranks": info.ranks, "nodes": info.nodes}
    known |= {"fake_ranks": info.fake_ranks, "device_name": record.device_name or None}
    found = []
    for index in range(count):
        events = [meters[index] for meters in by_rank if index < len(meters)]
        summary = summarize_events(events, **known, run_id=record.id, notes=info.notes)
        if ran_out and index == count - 1:
            summary = replace(
                summary, out_of_memory=True, peak_bytes=None, peak_bytes_by_rank=[], at_peak={}, largest={}
            )
        if summary.timeline or summary.loss or summary.peak_bytes is not None or summary.out_of_memory:
            found.append(summary)
    if not found and info.script:
        note = "No training step was measured: measuring was off, or the script called no backward()."
        return [summarize_events([[]], **known, run_id=record.id, notes=[*info.notes, note])]
    if not found:
        raise KitError(
            f"Run {record.id} has no metered steps. In its function, make `meter = hk.Meter(model, "
            "optimizer)` and put each training step inside `with meter.step(samples=len(batch)):`."
        )
    return found


def _split_by_meter(events: list[Event]) -> list[list[Event]]:
    """An event that names no meter is about all of them."""
    meters = dict.fromkeys(event["meter"] for event in events if "meter" in event) or {None: None}
    return [[event for event in events if event.get("meter", meter) == meter] for meter in meters]


def summarize_events(by_rank: Sequence[Sequence[Event]], **known: Any) -> Summary:
    """Summarise one Meter's events from each rank. `known` gives fields that the events may override."""

    def of_kind(kind: str) -> list[list[Event]]:
        return [[event for event in events if event["kind"] == kind] for events in by_rank]

    setup = dict(known)
    for event in of_kind("setup")[0]:
        notes = [*setup.get("notes", []), *(event.get("notes") or [])]
        setup |= {name: value for name, value in event.items() if value is not None}
        setup["notes"] = list(dict.fromkeys(notes))
    values = {f.name: setup[f.name] for f in fields(Summary) if f.name in setup}

    numbered = [{event["step"]: event for event in events} for events in of_kind("step") if events]
    shared = set.intersection(*map(set, numbered)) if numbered else set()
    steps = [[rank[number] for rank in numbered] for number in sorted(shared)]
    probes = [event for events in of_kind("memory") for event in events]

    sharing = values.get("model_ranks", 1)  # each of these ranks has counted the same samples
    values |= _times(steps, probes, sharing) | _memory(probes) | _communication(steps)
    values |= _pipeline(steps, (values.get("recipe") or {}).get("accumulation", 1))
    if all(of_kind("memory")) and "peak_bytes" in values:
        values["peak_bytes_by_rank"] = [max(e["peak_bytes"] for e in events) for events in of_kind("memory")]
    if any(event.get("loss_weight") for step in steps for event in step):
        values["loss"] = [*setup.get("loss", []), *map(_loss, steps)]  # a resumed run brings its past
    by_step = {event["metrics"]["step"]: event["metrics"] for event in of_kind("validation")[0]}
    if by_step:  # a requeued job may have evaluated a step twice, or one that it then lost
        values["validation"] = [by_step[n] for n in sorted(by_step) if n <= len(values.get("loss", []))]
    if batches := [total for step in steps if (total := _samples(step))]:
        values.setdefault("global_batch", median_low(batches) * (1 + values.get("fake_ranks", 0)) // sharing)
    for event in of_kind("maps")[0]:
        values["maps"] = _payload(event)
    return _qualified(Summary(**values))


def _qualified(summary: Summary) -> Summary:
    """Say why the times are not those of real hardware, if they are not, and drop what rests on them."""
    reasons = []
    if source_of(summary.device_name) == "emulated":
        summary = replace(summary, source="emulated")
        reasons.append("the CPU emulates the GPU")
    if summary.ranks_per_gpu > 1:
        reasons.append("the ranks take turns on a GPU, and communicate through sockets")
    if summary.fake_ranks:
        ranks = summary.ranks + summary.fake_ranks
        reasons.append(f"only rank 0 of {ranks} ran, so communication and NCCL's own buffers are left out")
        summary = replace(
            summary,
            ranks=ranks,
            samples_per_s=None,
            peak_bytes_by_rank=[],
            phase_s={phase: s for phase, s in summary.phase_s.items() if phase != "communication"},
        )
    if not reasons:
        return summary
    return replace(summary, mfu=None, stand_in="; ".join(filter(None, [summary.stand_in, *reasons])))


def _payload(event: Event) -> dict[str, Any]:
    return {name: value for name, value in event.items() if name not in ("kind", "time", "meter")}


def _samples(step: Step) -> int:
    return sum(event.get("samples") or 0 for event in step)


def _seconds(step: Step) -> float:
    return float(max(event["step_s"] for event in step))


def _timed(steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if all(event.get("timed") for event in step)]


def _loss(step: Step) -> float | None:
    """Weighted, because a mean of the ranks' means is wrong when their batches differ."""
    weighed = [(event.get("loss"), event["loss_weight"]) for event in step if event.get("loss_weight")]
    if not weighed or any(loss is None for loss, _ in weighed):  # JSON holds NaN as null
        return None
    return float(sum(loss * weight for loss, weight in weighed) / sum(weight for _, weight in weighed))


def _times(steps: Sequence[Step], probes: Sequence[Event], sharing: int) -> dict[str, Any]:
    timed = _timed(steps)
    if not timed:
        return {}
    times = [_seconds(step) for step in timed]
    found: dict[str, Any] = {"step_times": times, "step_s": median(times), "phase_s": {}}
    if len(times) > 1:
        found["step_s_spread"] = quantiles(times, method="inclusive")[::2]
    for phase in PHASES:
        if any(phase in event["phase_s"] for step in timed for event in step):
            found["phase_s"][phase] = median(fmean(e["phase_s"].get(phase, 0) for e in s) for s in timed)
    if all(_samples(step) for step in timed):
        found["samples_per_s"] = median(_samples(step) / _seconds(step) for step in timed) / sharing
        if rated := [probe for probe in probes if probe.get("flops_per_sample") and probe.get("peak_flops")]:
            flops = fmean(probe["flops_per_sample"] for probe in rated)  # stages differ
            found["mfu"] = found["samples_per_s"] * flops / (rated[-1]["peak_flops"] * len(timed[0]))
    return found


def _pipeline(steps: Sequence[Step], accumulation: int) -> dict[str, Any]:
    """With accumulation, the pipeline fills and drains several times in a step."""
    measured = [stages for step in _timed(steps) if (stages := pipeline.stage_steps(step))]
    if not measured:
        return {}
    count = 1 + max(pipeline.depth(measured[0], rank) for rank in range(len(measured[0])))
    microbatches = max(1, max(stage.microbatches for stage in measured[0]) // accumulation)
    found = {
        "stages": count,
        "microbatches": microbatches,
        "bubble": median(map(pipeline.bubble, measured)),
        "ideal_bubble": pipeline.ideal_bubble(count, microbatches),
    }
    return {"pipeline": found}


def _memory(probes: Sequence[Event]) -> dict[str, Any]:
    if not probes:
        return {}
    fullest = max(probes, key=lambda event: (event.get("out_of_memory", False), event["peak_bytes"]))
    found = {"memory_method": fullest["method"], "budget_bytes": fullest.get("budget_bytes")}
    if fullest.get("out_of_memory"):  # the step never reached its peak, so the peak is not known
        found["out_of_memory"] = True
    else:
        found |= {name: fullest[name] for name in ("peak_bytes", "at_peak", "largest")}
    if fullest.get("points"):
        found["memory_curve"] = {name: fullest[name] for name in ("points", "phases")}
    return found


def _communication(steps: Sequence[Step]) -> dict[str, Any]:
    """The timeline and the collectives of the step whose time is the median."""
    detailed = [step for step in steps if all("phases" in event for event in step)]
    candidates = _timed(detailed) or detailed[-1:]
    if not candidates:
        return {}
    typical = sorted(candidates, key=_seconds)[(len(candidates) - 1) // 2]
    busiest = max((event["collectives"] for event in typical), key=lambda c: sum(x["bytes"] for x in c))
    totals: dict[str, dict[str, int]] = {}
    for call in busiest:
        total = totals.setdefault(call["op"], {"calls": 0, "bytes": 0})
        total["calls"] += 1
        total["bytes"] += call["bytes"]
    return {"timeline": list(typical), "collectives": totals}
