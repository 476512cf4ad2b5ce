"""The curves here are made from known α and β, so the plot must say and draw those."""

from dataclasses import replace
from itertools import pairwise

import pytest
from matplotlib.text import Text

from hpcai_kit.backends.fit import Curve
from hpcai_kit.backends.plot import plot_backends
from hpcai_kit.base.errors import UsageError

MIB = 2**20
USUAL = [4**power for power in range(4, 13)]


def curve(backend, latency, bandwidth, nodes=1, sizes=USUAL):
    seconds = [latency + 1.5 * (size - sizes[0]) / bandwidth for size in sizes]  # 4 ranks send 1.5 tensors
    return Curve(backend, "all_reduce", 4, nodes, sizes, seconds, seconds, seconds, hardware="a test")


def words(figure):
    figure.draw_without_rendering()
    return " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())


def test_it_names_the_best_latency_and_the_best_bandwidth_and_draws_bus_bandwidth():
    figure = plot_backends([curve("mpi", 1e-5, 100 * MIB), curve("gloo", 2e-4, 400 * MIB)])
    said = words(figure)
    assert "MPI takes 10 µs for a small tensor, and Gloo reaches 400 MiB/s" in said
    assert "Gloo, 4 ranks within a node 200 µs, 400 MiB/s" in said and "Measured on a test" in said
    ends = [line.get_ydata()[-1] / MIB for line in figure.axes[1].lines]
    assert ends == pytest.approx([100, 100, 400, 400], rel=0.01)


def test_it_sets_the_network_against_a_node_and_keeps_a_warning_as_text():
    slow = replace(curve("nccl", 1e-4, 10 * MIB, nodes=2), warning=r"Sockets $\nonsense{$")
    said = words(plot_backends([slow, curve("nccl", 1e-5, 900 * MIB)]))
    assert "900 MiB/s within a node, and 10 MiB/s across 2 nodes" in said and slow.warning in said


@pytest.mark.parametrize("sizes", [USUAL, [16, 2**30], [3000, 3500], [4096]])
def test_six_curves_leave_room_for_every_label(sizes):
    figure = plot_backends(
        [curve(name, 1e-4, MIB, nodes, sizes) for name in ("nccl", "mpi", "gloo") for nodes in (1, 2)]
    )
    assert ("bandwidth not found" in words(figure)) == (len(sizes) == 1)
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert boxes and all(left.x1 < right.x0 for left, right in pairwise(boxes))
    key = figure.axes[1].get_legend().get_window_extent()
    assert key.x1 <= figure.bbox.x1 and key.y0 >= 0


def test_it_refuses_what_was_not_measured():
    with pytest.raises(UsageError, match="These were: all_reduce"):
        plot_backends([curve("gloo", 1e-4, MIB)], "broadcast")
    for other in ([], "gloo", None):
        with pytest.raises(UsageError, match="compare_backends"):
            plot_backends(other)
