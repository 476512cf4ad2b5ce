"""A timed all-reduce, which says what it travelled over."""

from hpcai_kit.backends import compare as backends
from hpcai_kit.base.units import format_bytes, format_seconds
from hpcai_kit.doctor.finding import Finding
from hpcai_kit.launcher import Placement
from hpcai_kit.measure.summary import source_of

_BYTES = 4 * 2**20
_SLOW = 100e6  # bytes a second: less than gigabit Ethernet carries


def all_reduce(placed: Placement) -> Finding:
    backend = "nccl" if placed.device == "cuda" else "gloo"
    (curve,) = backends.measure(placed, backend, ["all_reduce"], [_BYTES])
    if placed.ranks == 1:
        return Finding("all-reduce", "ok", f"{backend} works on {curve.hardware}; no link to time")
    (seconds,), (rate,) = curve.seconds, curve.bus_bandwidths
    detail = (
        f"4 MiB among {curve.ranks} ranks {curve.where}: {format_seconds(seconds)}, {format_bytes(rate)}/s, "
        f"by {backend} over {curve.transport or 'a transport that it did not name'} "
        f"({source_of(curve.hardware)})"
    )
    remedy = curve.warning
    if not remedy and placed.nodes > 1 and rate < _SLOW:
        remedy = "If `ip link` on a node lists a faster network, make it the site file's `interface`."
    return Finding("all-reduce", "warn" if remedy else "ok", detail, remedy or "")
