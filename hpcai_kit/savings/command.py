"""`hpcai demo`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from hpcai_kit.base.errors import UsageError


def demo(
    out: Annotated[Path, Option(help="The folder for savings.png")] = Path(),
    record: Annotated[Path | None, Option(help="Also keep the ladder in this file, for hk.recorded")] = None,
    ranks: Annotated[int | None, Option(help="Devices in all; by default all that the site offers")] = None,
    nodes: Annotated[int | None, Option(help="Spread the ranks over this many nodes")] = None,
    site: Annotated[str | None, Option(help="local, slurm, pbs or a site file")] = None,
    json: Annotated[bool, Option("--json", help="Print the summaries as JSON, and nothing else")] = False,
) -> None:
    """Train the climate downscaler from one device to FSDP, and draw what each configuration saves."""
    from hpcai_kit.launcher import place
    from hpcai_kit.measure.summary import source_of
    from hpcai_kit.records import to_json
    from hpcai_kit.savings.ladder import NOT_A_RECORDING, ladder
    from hpcai_kit.savings.plots.savings import plot_savings
    from hpcai_kit.training.sizing import gpu_of
    from hpcai_kit.training.train import writable

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {out}: {error.strerror}.") from None
    picture = out / "savings.png"
    for file in filter(None, (picture, record)):
        writable(file)
    where = place(ranks=ranks, nodes=nodes, site=site)
    if record and (gpu := gpu_of(where)) and source_of(gpu.name) == "emulated":
        raise UsageError(NOT_A_RECORDING)
    if ranks is None and where.device == "cpu" and where.ranks == 1:
        ranks = 2  # on one core they take turns, but the savings in memory still show
    with redirect_stdout(sys.stderr):
        summaries = ladder("climate", ranks=ranks, nodes=nodes, site=site)
    if record:
        summaries.save(record)
    plot_savings(summaries).savefig(picture, dpi=160)
    print(to_json([summary.to_dict() for summary in summaries]) if json else summaries)
    print(f"Wrote {picture}" + (f" and {record}" if record else ""), file=sys.stderr)
