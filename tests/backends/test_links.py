"""hk.compare_backends, its model, and the reading of NCCL's log."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcai_kit as hk
from hpcai_kit.backends.fit import COLLECTIVES, Curve, nccl_transport

SIZES = [4**power for power in range(2, 14)]


@given(st.floats(1e-5, 1e-2), st.floats(1e7, 1e11), st.integers(2, 64))
def test_the_fit_finds_the_latency_and_bandwidth_of_an_ideal_ring(latency, bandwidth, ranks):
    seconds = [latency + 2 * (ranks - 1) / ranks * size / bandwidth for size in SIZES]
    curve = Curve("gloo", "all_reduce", ranks, 1, SIZES, seconds, seconds, seconds)
    assert curve.bandwidth == pytest.approx(bandwidth, rel=1e-3)
    assert curve.predict(SIZES[5]) == pytest.approx(seconds[5], rel=0.25)


def test_a_disturbed_repeat_does_not_lower_the_bandwidth():
    curve = Curve("gloo", "broadcast", 2, 2, [1, 10**6], [0.001, 1.3], [0.001, 1.001], [0.002, 1.5])
    assert curve.bandwidth == pytest.approx(1e6)


def test_a_bandwidth_that_did_not_show_is_missing():
    assert Curve("gloo", "broadcast", 2, 1, [8, 16], [1.0, 1.0], [0.9, 1.0], [2.0, 2.0]).bandwidth is None


@pytest.mark.parametrize(
    ("via", "transport"),
    [
        ("[send] via NET/IB/0/GDRDMA", "NET/IB with GPUDirect"),
        ("[receive] via NET/AWS Libfabric/1", "NET/AWS Libfabric"),
        ("[send] via NET/Socket/0", "NET/Socket"),
        ("via P2P/CUMEM/read", "P2P"),
        ("via SHM/direct/direct", "SHM"),
    ],
)
def test_nccls_transport_is_read_from_its_log(via, transport):
    # Invented lines in NCCL's form. It sets up a socket network even where no channel uses it.
    log = (
        f"n1:9:9 [0] NCCL INFO Using network Socket\nn1:9:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] {via}\n"
    )
    found, warning = nccl_transport(log)
    assert found == transport and bool(warning) == ("Socket" in via)
    assert nccl_transport("") == (None, None)


def test_every_collective_is_timed_at_sizes_that_divide_among_the_ranks():
    curves = hk.compare_backends(ranks=3, backends=["gloo"], collectives=COLLECTIVES, sizes=[100, "1KiB"])
    assert [curve.collective for curve in curves] == list(COLLECTIVES)
    for curve in curves:
        assert curve.sizes == [108, 1032] and 0 < curve.fastest[0] <= curve.seconds[0] <= curve.slowest[0]
    assert "TCP on lo" in repr(curves) and "Measured on" in curves._repr_html_()


@pytest.mark.parametrize(
    "options", [{"ranks": 1}, {"backends": ["ucc"]}, {"collectives": []}, {"sizes": [8]}]
)
def test_a_comparison_that_cannot_work_is_refused(options):
    with pytest.raises(hk.UsageError):
        hk.compare_backends(**options)


@pytest.mark.real_gpu
def test_nccl_names_its_transport():
    if hk.site().ranks < 2:
        pytest.skip("needs two GPUs")
    assert all(curve.transport for curve in hk.compare_backends(backends=["nccl"]))
