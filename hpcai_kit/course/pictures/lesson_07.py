"""Drawings for 07_activation_checkpointing."""

import math

from matplotlib.figure import Figure

from hpcai_kit.measure.plots import look


def held_at_peak(blocks: int, saved_per_block: int, size: int) -> tuple[int, int]:
    """With `size` blocks to a checkpoint: the inputs kept, and the inside of one, in units of an input."""
    return math.ceil(blocks / size), size * saved_per_block - 1  # its own input is among those kept


@look.styled()
def segment_sizes(blocks: int = 32, saved_per_block: int = 16) -> Figure:
    sizes = [2**power for power in range(blocks.bit_length())]
    plain = blocks * saved_per_block
    parts = [held_at_peak(blocks, saved_per_block, size) for size in sizes]
    kept, inside = ([100 * part / plain for part in column] for column in zip(*parts, strict=True))
    totals = [a + b for a, b in zip(kept, inside, strict=True)]
    best = sizes[totals.index(min(totals))]
    title = f"For {blocks} blocks, {best} to a checkpoint is best: {min(totals):.0f}% of the activations"
    figure = look.new_plot(
        (8.5, 3.1), title, [], how="Predicted, by counting tensors the size of a block's input."
    )
    axes, labels = figure.subplots(), [str(size) for size in sizes]
    axes.bar(labels, kept, 0.6, color=look.BLUE, label="the checkpoints")
    bars = axes.bar(labels, inside, 0.6, kept, color=look.ORANGE, label="the inside of one, recomputed")
    axes.bar_label(bars, [f"{total:.0f}%" for total in totals], padding=3)
    axes.set(xlabel="blocks in one checkpoint", ylabel="peak, % of the plain model's", ylim=(0, 112))
    axes.grid(False, axis="x")
    axes.legend(loc="upper left")
    return figure
