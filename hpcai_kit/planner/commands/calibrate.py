"""`hpcai plan calibrate`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from hpcai_kit.base.errors import UsageError


def calibrate(
    out: Annotated[Path, Option(help="The cluster file to write.")] = Path("calibrated.toml"),
    ranks: Annotated[int | None, Option(help="Devices in all; by default all that the site offers.")] = None,
    nodes: Annotated[int | None, Option(help="Spread the ranks over this many nodes.")] = None,
    site: Annotated[str | None, Option(help="local, slurm, pbs or a site file.")] = None,
    precision: Annotated[str | None, Option(help="By default, fp32 on CPUs and bf16 on GPUs.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Measure the compute and the collectives of your devices, and write them as a cluster file."""
    from hpcai_kit.planner import calibration
    from hpcai_kit.training.train import writable

    if writable(out).exists() and not force:
        raise UsageError(f"{out} exists. Name another file with --out, or replace it with --force.")
    found = calibration.calibrate(ranks=ranks, nodes=nodes, site=site, precision=precision)
    found.save(out)
    print(
        f"{found!r}\nWrote {out}. Plan with it: hpcai plan search MODEL --cluster {shlex.quote(str(out))} ..."
    )
