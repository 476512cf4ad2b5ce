"""`hpcai plan export` and `hpcai plan simulate`: layouts for the ASTRA-sim network simulator."""

import json
import shlex
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpcai_kit.base.errors import UsageError
from hpcai_kit.planner.commands import plan

if TYPE_CHECKING:
    from hpcai_kit.planner import Plan

_AS_IN_SEARCH = typer.Option(help="As in `hpcai plan search`.", rich_help_panel="Narrow the search")
Count = Annotated[int | None, _AS_IN_SEARCH]
Choice = Annotated[str | None, _AS_IN_SEARCH]
Switch = Annotated[bool | None, _AS_IN_SEARCH]


def _search(given: dict[str, Any]) -> "Plan":
    """From a command's options. Refuses, with the advice, if nothing fits."""
    from hpcai_kit import planner

    shape = ("gpus_per_node", "node_gbps", "nodes_per_switch", "oversubscription")
    model, cluster = plan.job(**{name: given[name] for name in ("model", "seq", "cluster", "gpus", *shape)})
    pins: dict[str, Any] = {field.name: given.get(field.name) for field in fields(planner.Layout)}
    found = planner.search(model, cluster, given["global_batch"], **pins)
    if not found.ranked:
        raise UsageError("\n".join(found.advice))
    return found


def export(
    context: typer.Context,
    model: plan.ModelArg,
    cluster: plan.ClusterOpt,
    global_batch: plan.BatchOpt,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    gpus: plan.GpusOpt = None,
    seq: plan.SeqOpt = None,
    gpus_per_node: plan.PerNodeOpt = None,
    node_gbps: plan.GbpsOpt = None,
    nodes_per_switch: plan.PerSwitchOpt = None,
    oversubscription: plan.SpineOpt = None,
    dp: Count = None,
    tp: Count = None,
    pp: Count = None,
    micro_batch: Count = None,
    seq_parallel: Switch = None,
    interleave: Count = None,
    zero: Count = None,
    recompute: Choice = None,
    attention: Choice = None,
    placement: Choice = None,
    as_json: plan.JsonOpt = False,
) -> None:
    """Write the best layout, or the one that you pin down, as Chakra traces and ASTRA-sim's other files."""
    from hpcai_kit.planner import astra
    from hpcai_kit.planner.astra.exporting import FLAGS

    best = _search(context.params).best
    folder = astra.export(best, out)
    if as_json:
        print(json.dumps([best.to_dict()], indent=2))
    else:
        command = " \\\n    ".join(["AstraSim_Analytical_Congestion_Unaware", *FLAGS])
        print(f"{best!r}\n\nWrote {best.layout.gpus:,} traces. To simulate them:")
        print(f"  cd {shlex.quote(str(folder))} && {command}")


def simulate(
    context: typer.Context,
    model: plan.ModelArg,
    cluster: plan.ClusterOpt,
    global_batch: plan.BatchOpt,
    simulator: Annotated[str, typer.Option(help="The path of AstraSim_Analytical_Congestion_Unaware.")],
    top: Annotated[int, typer.Option(min=1, help="How many layouts to simulate.")] = 5,
    timeout: Annotated[float, typer.Option(help="Seconds to allow each simulation.")] = 600,
    gpus: plan.GpusOpt = None,
    seq: plan.SeqOpt = None,
    gpus_per_node: plan.PerNodeOpt = None,
    node_gbps: plan.GbpsOpt = None,
    nodes_per_switch: plan.PerSwitchOpt = None,
    oversubscription: plan.SpineOpt = None,
    dp: Count = None,
    tp: Count = None,
    pp: Count = None,
    micro_batch: Count = None,
    seq_parallel: Switch = None,
    interleave: Count = None,
    zero: Count = None,
    recompute: Choice = None,
    attention: Choice = None,
    placement: Choice = None,
    as_json: plan.JsonOpt = False,
) -> None:
    """Rank the best layouts again, by running each through an ASTRA-sim that you have built."""
    from hpcai_kit.base.table import Table
    from hpcai_kit.planner import astra

    results = astra.rerank(_search(context.params).top(top), simulator, timeout)
    if as_json:
        print(json.dumps([result.to_dict() for result in results], indent=2))
        return
    rows, notes = [], [results[0].estimate.provenance, "Both take their compute times from the planner."]
    for result in results:
        layout, planned_s, times = result.estimate.layout, result.estimate.step_s, ["–", "–"]
        if result.step_s is None:
            notes.append(f"{layout.degrees}: {result.failure}")
        else:
            times = [f"{result.step_s:.4g} s", f"{result.step_s / planned_s - 1:+.1%}"]
        rows.append([layout.degrees, layout.options, str(result.planner_rank), f"{planned_s:.4g} s", *times])
    print(Table(["layout", "with", "planner's rank", "planner", "ASTRA-sim", "difference"], rows, notes))
