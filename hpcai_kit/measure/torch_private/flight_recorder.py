"""What torch knows of this rank's process groups and their collectives."""

import math
import pickle
from typing import Any

import torch


def _flight_recorders(*, entries: bool) -> list[dict[str, Any]]:
    """torch's own log of collectives: one for Gloo and, in a CUDA build, one for NCCL."""
    c10d = torch._C._distributed_c10d
    dumps = [getattr(c10d, name) for name in ("_dump_fr_trace", "_dump_nccl_trace") if hasattr(c10d, name)]
    if not torch.distributed.is_initialized():
        return []
    # Bytes that torch has just made in this process. The arguments: entries, stack traces, only active.
    return [pickle.loads(dump(entries, False, False)) for dump in dumps]


def collective_counts() -> tuple[int, int]:
    """Two numbers that grow as this rank starts collectives, and as they finish."""
    groups = [
        group for log in _flight_recorders(entries=False) for group in log.get("pg_status", {}).values()
    ]
    started = sum(int(group["last_enqueued_collective"]) + 1 for group in groups)
    return started, sum(int(group["last_completed_collective"]) + 1 for group in groups)


def group_count() -> int:
    """How many process groups this rank has finished making."""
    return len(torch.distributed.distributed_c10d._world.pg_names)


def has_short_timeout() -> bool:
    """Whether the user gave a process group a timeout below the default, and so may be waiting for it."""
    for group in list(torch.distributed.distributed_c10d._world.pg_names):
        for device in group._device_types:
            timeout = getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)
            if timeout and timeout.total_seconds() < 600:
                return True
    return False


def recent_collectives() -> tuple[list[dict[str, Any]], dict[str, int]]:
    """This rank's unfinished collectives, and how many it has called in each group where that is known."""
    logs = [log.get("entries", []) for log in _flight_recorders(entries=True)]
    entries = [entry for log in logs for entry in log]
    # NCCL logs a batch of sends and receives once more as a whole, under the previous collective's number.
    messages = {(entry["process_group"], entry["op_id"]) for entry in entries if entry["is_p2p"]}
    entries = [entry for entry in entries if (entry["process_group"], entry["op_id"]) not in messages]
    groups = dict(torch.distributed.distributed_c10d._world.pg_names)
    members = {name: torch.distributed.get_process_group_ranks(group) for group, name in groups.items()}
    # The log is a ring. Until it has wrapped round, a group that is not in it has never been used.
    complete = bool(entries) and all(log[0]["record_id"] == 0 for log in logs if log)
    called: dict[str, int] = dict.fromkeys(members, 0) if complete or collective_counts()[0] == 0 else {}
    pending = []
    for entry in entries:
        group, number = entry["process_group"][0], entry["collective_seq_id"]
        called[group] = max(called.get(group, 0), number)
        # NCCL runs an uneven all-gather as one broadcast from each rank, and an uneven reduce-scatter as one
        # reduce to each. These parts are logged under the number of the whole, and are never retired.
        is_part = entry["profiling_name"].endswith("_oop")
        if not entry["retired"] and not is_part and group in members:
            count = sum(math.prod(shape) for shape in entry["input_sizes"])
            size = f"{count:,} × {'/'.join(sorted(set(entry['input_dtypes']))).lower()}"
            op = entry["profiling_name"].partition(":")[2].strip("_")
            pending.append(
                {"group": group, "number": number, "op": op, "size": size, "members": members[group]}
            )
    return pending, called
