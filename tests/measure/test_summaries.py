import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcai_kit as hk
from hpcai_kit.base.units import format_bytes, parse_bytes
from hpcai_kit.measure.compare import loss_gap, scaling_curves
from hpcai_kit.measure.summarize import summarize_events
from hpcai_kit.measure.summary import Summary


def step(number, seconds, samples=4, loss=1.0):
    values = {"step": number, "timed": number > 1, "step_s": seconds, "phase_s": {"forward": seconds}}
    return {"kind": "step", "samples": samples, "loss": loss, "loss_weight": samples, **values}


def memory(peak):
    return {"kind": "memory", "method": "live tensors", "peak_bytes": peak, "at_peak": {}, "largest": {}}


def test_a_step_is_as_slow_as_its_slowest_rank_and_memory_is_the_fullest_ranks():
    first = [step(1, 50), step(2, 1), step(3, 4), step(4, 1), step(5, 9), memory(10)]
    second = [step(1, 50), step(2, 2), step(3, 1), step(4, 3), memory(30)]  # it never finished step 5
    summary = summarize_events([first, second])
    assert (summary.step_times, summary.step_s, summary.step_s_spread) == ([2, 4, 3], 3, [2.5, 3.5])
    assert (summary.samples_per_s, summary.global_batch, summary.peak_bytes) == (8 / 3, 8, 30)


@given(st.lists(st.lists(st.floats(0, 10), max_size=4), min_size=1, max_size=4).filter(any))
def test_the_loss_is_the_mean_over_all_samples_however_they_are_shared(shares):
    ranks = [[step(1, 1, len(share), sum(share) / len(share) if share else None)] for share in shares]
    everything = [value for share in shares for value in share]
    assert summarize_events(ranks).loss == [pytest.approx(sum(everything) / len(everything))]


def test_a_summary_survives_json_and_a_newer_format_is_refused():
    summary = Summary(loss=[1.0, None], peak_bytes=5, maps={"true": [[1.0]]})
    assert Summary.from_dict(json.loads(json.dumps(summary.to_dict(details=True)))) == summary
    assert "maps" not in summary.to_dict() and Summary(loss=[math.nan]).to_dict()["loss"] == [None]
    with pytest.raises(hk.KitError, match="Upgrade"):
        Summary.from_dict({"format": 99})


@pytest.mark.parametrize(
    ("damage", "field"),
    [
        ({"ranks": "two"}, "ranks"),
        ({"ranks": 0}, "ranks"),
        ({"loss": [[1]]}, "loss"),
        ({"label": None}, "label"),
        ({"at_peak": {"other": "x"}}, "at_peak"),
    ],
)
def test_a_damaged_summary_is_refused_by_field(damage, field):
    with pytest.raises(hk.KitError, match=field):
        Summary.from_dict(Summary().to_dict() | damage)


def test_scaling_is_told_apart_by_the_batches_and_repeats_give_the_spread():
    points = [(1, 8, 100), (2, 8, 140), (2, 8, 150), (2, 8, 190), (2, 16, 180)]
    curves = scaling_curves([Summary(ranks=r, global_batch=b, samples_per_s=s) for r, b, s in points])
    strong, weak = curves["strong"][-1], curves["weak"][-1]
    assert (strong.low, strong.speedup, strong.high, strong.efficiency) == (1.4, 1.5, 1.9, 0.75)
    assert weak.speedup == 1.8
    with pytest.raises(hk.UsageError, match="neither"):
        scaling_curves([Summary(ranks=r, global_batch=b, samples_per_s=1) for r, b in [(1, 8), (2, 12)]])


def test_a_loss_that_is_not_finite_never_agrees():
    assert loss_gap([Summary(loss=[2.0, 1.0]), Summary(loss=[2.0, 0.9])]) == pytest.approx(0.1)
    assert loss_gap([Summary(loss=[2.0, 1.0]), Summary(loss=[2.0, None])]) == math.inf


@pytest.mark.parametrize(
    ("text", "size"), [("200MiB", 200 * 2**20), ("1.5 GB", 1.5e9), ("16G", 2**34), ("512", 512), (2e6, 2e6)]
)
def test_amounts_of_memory(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "MiB", "-1GB", "1 GiBs", 0, True, math.nan, math.inf, None])
def test_what_is_no_amount_of_memory(text):
    with pytest.raises(hk.UsageError):
        parse_bytes(text)


@given(st.integers(1, 2**45))
def test_a_printed_size_reads_back(size):
    assert parse_bytes(format_bytes(size).replace(",", "")) == pytest.approx(size, rel=0.01)


def test_a_resumed_run_continues_the_loss_curve_that_it_was_given():
    events = [{"kind": "setup", "loss": [3.0, 2.0]}, step(1, 1, loss=1.0)]
    assert summarize_events([events]).loss == [3.0, 2.0, 1.0]
