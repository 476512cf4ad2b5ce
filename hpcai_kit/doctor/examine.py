"""`hpcai doctor`: will the course work here, and if not, how to fix it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hpcai_kit.base.errors import KitError
from hpcai_kit.doctor import machine, network, scheduler
from hpcai_kit.doctor.finding import Finding
from hpcai_kit.launcher import Placement, RunFailed, place, sites
from hpcai_kit.launcher.runs import allocated, launch_on

__all__ = ["Finding", "examine"]

_REMEDIES = {
    "folder_not_shared": "Set `runs` in the site file to a folder that every node can see.",
    "never_starts": "Lower `nodes`, `ranks_per_node` or `time` in the site file, or change `partition`.",
    "stall": "The ranks cannot reach each other. Set `interface` in the site file, and check the firewall.",
}
_USUAL_REMEDY = (
    "Fix what the message names. The site file's `setup`, `python` and `interface` are the usual causes."
)


def examine(site: str | None = None, rehearse_into: Path | None = None) -> Iterator[Finding]:
    """Findings as they are made. On a cluster this queues one job."""
    where = sites.site(site)
    on_cluster = where.scheduler != "local"
    # A login node need have no GPU, so a cluster's GPUs are judged where they are.
    here = list(machine.judge(machine.look(), gpus_wanted=None if on_cluster else 0))
    here += [scheduler.run_folder(where), scheduler.answers(where)]
    yield from here
    if any(finding.level == "fail" for finding in here):
        return
    stage = "ranks"
    try:
        ranks = None if where.ranks > 1 or where.device == "cuda" else 2  # two would not fit on one GPU
        placed = place(site=where, ranks=ranks, nodes=min(2, where.nodes))
        time = min(30 if rehearse_into else 5, (where.max_time or 1800) // 60) or 1
        with allocated(placed, time) as placed:
            nodes = list(_nodes(placed)) if on_cluster else []
            yield from nodes
            if any(finding.level == "fail" for finding in nodes):
                return
            stage = "all-reduce"
            yield network.all_reduce(placed)
            if rehearse_into:
                from hpcai_kit.doctor.rehearsing import rehearse

                stage = "rehearsal"
                yield from rehearse(placed, rehearse_into)
    except KitError as error:
        cause = error.cause if isinstance(error, RunFailed) else ""
        yield Finding(stage, "fail", str(error), _REMEDIES.get(cause, _USUAL_REMEDY))


def _nodes(placed: Placement) -> Iterator[Finding]:
    """One CPU rank a node, with no process group: it must start even where CUDA or Gloo is broken."""
    run = launch_on(
        replace(placed, ranks=placed.nodes, device="cpu"), machine.look_from_cpu_rank, backend=None
    )
    hosts = " and ".join(facts.host for facts in run.results)
    yield Finding("shared folder", "ok", f"{hosts} can read and write {run.folder.parent}")
    wanted = placed.ranks // placed.nodes if placed.device == "cuda" else 0
    for facts in run.results:
        for finding in machine.judge(facts, wanted, must_match=machine.look()):
            if finding.level != "ok" or finding.check in ("driver", "GPUs"):
                yield finding._replace(check=f"{finding.check} on {facts.host}")
