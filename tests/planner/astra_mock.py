"""A stand-in for ASTRA-sim, which the tests cannot build. It shares no code with the exporter.

It has the real one's traps: an integer of the wrong type reads as 0, two ranks are charged for the innermost
dimension in which they differ, and a deadlock only leaves lines out. With ASTRA_SIM set to the real
simulator's path, test_astra.py compares the two.
"""

import json
import re
import sys
from collections import defaultdict, deque
from pathlib import Path


def varint(data, at):
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def fields(data):
    found, at = defaultdict(list), 0
    while at < len(data):
        key, at = varint(data, at)
        value, at = varint(data, at)
        if key & 7 == 2:
            value, at = data[at : at + value], at + value
        found[key >> 3].append(value)
    return found


def read_trace(path):
    data, at, messages = Path(path).read_bytes(), 0, []
    while at < len(data):
        size, at = varint(data, at)
        messages.append(fields(data[at : at + size]))
        at += size
    assert messages[0][1] == [b"0.0.4"]
    nodes = []
    for message in messages[1:]:
        packed, at, after = b"".join(message[5]), 0, []
        while at < len(packed):
            number, at = varint(packed, at)
            after.append(number)
        given = {attribute[1][0].decode(): attribute for attribute in map(fields, message[10])}
        node = {"id": message[1][0], "type": message[3][0], "after": after, "micros": sum(message[7])}
        for name, field in {"type": 9, "size": 9, "src": 7, "dst": 7, "tag": 7}.items():
            node[f"comm_{name}"] = sum(given[f"comm_{name}"][field]) if f"comm_{name}" in given else None
        nodes.append(node | {"group": given["pg_name"][29][0].decode() if "pg_name" in given else None})
    return nodes


def read_network(path):
    lists = re.findall(r"^(\w+): \[(.*)\]$", Path(path).read_text(), re.MULTILINE)
    return {key: items.split(", ") if key == "topology" else json.loads(f"[{items}]") for key, items in lists}


def hop_ns(network, one, other, size):
    for count, gib_s, latency in zip(*map(network.get, ("npus_count", "bandwidth", "latency")), strict=True):
        if one % count != other % count:
            return 2 * latency + size / (gib_s * 2**30) * 1e9
        one, other = one // count, other // count


def replay(traces, network, groups):
    """When each rank that finishes does so, in nanoseconds."""
    ended, mail, waiting = [{} for _ in traces], defaultdict(deque), defaultdict(dict)

    def advance(rank, node):
        start, ends = max((ended[rank][n] for n in node["after"]), default=0), ended[rank]
        route = node["comm_src"], node["comm_dst"], node["comm_size"], node["comm_tag"]
        if node["type"] == 4:
            ends[node["id"]] = start + 1000 * node["micros"]
        elif node["type"] == 5:
            ends[node["id"]] = start + hop_ns(network, *route[:3])
            mail[route].append(ends[node["id"]])
        elif node["type"] == 6 and mail[route]:
            ends[node["id"]] = max(start, mail[route].popleft())
        elif node["type"] == 7:
            ring, call = groups[node["group"]], (node["group"], node["comm_type"], node["comm_size"])
            waiting[call][rank] = start, node["id"]
            if sorted(waiting[call]) == ring and len(ring) > 1:
                piece = node["comm_size"] / (1 if node["comm_type"] == 2 else len(ring))
                hops = (len(ring) - 1) * (2 if node["comm_type"] == 0 else 1)
                end = max(waiting[call].values())[0] + hops * hop_ns(network, *ring[:2], piece)
                for member, (_, number) in waiting.pop(call).items():
                    ended[member][number] = end
        return node["id"] in ends

    done = -1
    while done < (done := sum(map(len, ended))):
        for rank, trace in enumerate(traces):
            while len(ended[rank]) < len(trace) and advance(rank, trace[len(ended[rank])]):
                pass
    return {rank: max(ends.values()) for rank, ends in enumerate(ended) if len(ends) == len(traces[rank])}


def main():
    flags = dict(flag[2:].replace("-configuration", "").split("=") for flag in sys.argv[1:])
    network, ranks = read_network(flags["network"]), 1
    for count in network["npus_count"]:
        ranks *= count
    traces = [read_trace(f"{flags['workload']}.{rank}.et") for rank in range(ranks)]
    for rank, end in replay(traces, network, json.loads(Path(flags["comm-group"]).read_text())).items():
        print(f"[workload] [info] sys[{rank}] finished, {round(end)} cycles, exposed communication 0 cycles.")


if __name__ == "__main__":
    main()
