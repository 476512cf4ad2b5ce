"""A site from `sinfo`: the partition with the most usable GPU nodes, and a rank's share of one."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.units import parse_time
from hpcai_kit.launcher.drafting.slurm_forms import count_hosts, gpu_keys, read_gpus

FORMAT = "%P|%l|%m|%G|%t|%N|%c"
_OUT_OF_SERVICE = ("down", "drain", "drng", "fail", "maint", "inval", "unk", "futr")


@dataclass(frozen=True)
class _Kind:
    """Nodes that are alike, in one partition."""

    partition: str
    default: bool
    time_limit: int
    memory: int
    gpus: tuple[tuple[str | None, int], ...]
    cores: int | None


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}\+?", text):  # a plus: and some nodes have more
        raise UsageError(f"{text!r} is not a number")
    return int(text.rstrip("+"))


def _usable_nodes(lines: list[str]) -> Counter[_Kind]:
    nodes: Counter[_Kind] = Counter()
    for number, line in enumerate(lines, 1):
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) == 1 or (cells[0].upper(), cells[1].upper()) == ("PARTITION", "TIMELIMIT"):
            continue
        try:
            if len(cells) < 6:
                raise UsageError(f"it does not have the columns {FORMAT}")
            name, limit, memory, gres, state, hosts, *cores = cells
            # A star marks the default partition, but a node that does not answer.
            if hosts and "*" not in state and not state.lower().startswith(_OUT_OF_SERVICE):
                kind = _Kind(
                    name.rstrip("*"),
                    name.endswith("*"),
                    parse_time(limit),
                    _number(memory),
                    tuple(read_gpus(gres)),
                    _number(cores[0]) if cores and cores[0] else None,
                )
                nodes[kind] += count_hosts(hosts)
        except UsageError as error:
            raise UsageError(f"Cannot read line {number} of sinfo's output: {error}") from None
    return nodes


def read(lines: list[str], partition: str | None) -> tuple[dict[str, Any], list[str]]:
    """The site's values, and remarks for whoever reads the draft."""
    nodes = _usable_nodes(lines)
    names = sorted({kind.partition for kind in nodes})
    choices = [kind for kind in nodes if partition in (None, kind.partition)]
    if not choices:
        which = f"The partition {partition!r} has no" if partition else "sinfo lists no"
        raise UsageError(f"{which} usable nodes. Partitions that have some: {', '.join(names) or 'none'}.")
    best = max(choices, key=lambda kind: (bool(kind.gpus), kind.default, nodes[kind]))
    gpu_type, ranks = max(best.gpus, key=lambda gpu: gpu[1], default=(None, 2))
    values: dict[str, Any] = {
        "partition": best.partition,
        "nodes": min(2, nodes[best]),
        "ranks_per_node": ranks,
    }
    if best.gpus:
        values |= gpu_keys("gres", gpu_type)
    if best.cores:
        values["cores_per_rank"] = max(1, min(8, best.cores // ranks))
    if best.memory > 1:  # 1 means that the site does not schedule memory
        values["memory_per_rank"] = f"{max(1, min(32768, best.memory * 9 // 10 // ranks))}M"
    if best.time_limit:
        values["max_time"] = f"{-(-min(best.time_limit, 7200) // 60)}m"
    others = [name for name in names if name != best.partition]
    return values, [f"Other partitions, for --partition: {', '.join(others)}"] if others else []
