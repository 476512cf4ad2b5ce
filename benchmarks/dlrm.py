"""DLRM: what placing the tables saves, how soon the defaults learn, and what the contest's solution gains.

    .venv/bin/python benchmarks/dlrm.py train
    .venv/bin/python benchmarks/dlrm.py contest
    make cluster && .cluster/on login .venv/bin/python benchmarks/dlrm.py link

`link` slows the link between the practice cluster's nodes itself, and leaves it at full speed. Exits with 1
if a target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import hpcai_kit as hk
from tools import notebook_files

ROOT = Path(__file__).parents[1]
CLUSTER = Path(os.environ.get("HPCAI_SITE", "")).parent  # `on` sets it to the cluster's site.toml
ROUNDS = 3


def train() -> dict[str, bool]:
    with tempfile.TemporaryDirectory() as cache:  # so that converting the data is timed too
        began = time.perf_counter()
        command = [Path(sys.executable).with_name("hpcai"), "train", "dlrm", "--json"]
        printed = subprocess.check_output(command, env={**os.environ, "HPCAI_CACHE": cache})
        seconds = time.perf_counter() - began
    auc = json.loads(printed)["metrics"]["auc"]
    print(f"hpcai train dlrm: AUC {auc:.3f} in {seconds:.1f} s")
    return {"an AUC of 0.885 within 60 s": auc >= 0.885 and seconds <= 60}


def shape(rate: str) -> None:
    subprocess.run([ROOT / "tests/cluster/shape.sh", CLUSTER, rate], check=True)


def link() -> dict[str, bool]:
    if not (CLUSTER / "on").exists():
        sys.exit("Run this on the practice cluster's login host: .cluster/on login ...")
    workload, found = replace(hk.workload("dlrm"), held_out=None), {}
    where = {"nodes": 2, "ranks": 2, "device": "cpu"}
    try:
        with hk.reserve(**where, time="10m"):
            for rate in ("off", "100mbit") * ROUNDS:
                shape(rate)
                for strategy in ("ddp", "tables"):
                    steps = 30 if rate == "off" else 6
                    recipe = hk.Recipe(strategy, optimizer="adamw" if strategy == "ddp" else "lazy_adamw")
                    run = hk.train(workload, recipe, steps=steps, **where, quiet=True)
                    found.setdefault((rate, strategy), []).append(run.summary)
    finally:
        shape("off")

    step = {case: statistics.median(s.step_s for s in summaries) for case, summaries in found.items()}
    for (rate, strategy), (summary, *_) in found.items():
        sent = sum(calls["bytes"] for calls in summary.collectives.values())
        print(
            f"shaping {rate:<8} {strategy:<7} {step[rate, strategy] * 1e3:6.1f} ms a step, "
            f"{sent / 2**20:.2f} MiB given to collectives, peak {summary.peak_bytes / 2**20:.1f} MiB"
        )
    return {"placed tables are faster on the slow link": step["100mbit", "tables"] < step["100mbit", "ddp"]}


def contest() -> dict[str, bool]:
    names = {"__name__": "__main__"}
    for cell in notebook_files.read(ROOT / "solutions/16_dlrm_contest.ipynb").cells:
        if (
            cell.cell_type == "code"
            and "try-it" not in cell.metadata.get("tags", [])
            and "hk.check" not in cell.source
        ):
            exec(cell.source, names)
    race = hk.Contest(target=names["TARGET"])
    results = [race.run(entry, ranks=2, label=label, quiet=True) for label, entry in names["steps"].items()]
    print(race.compare(*results))
    return {"the solution is 3 times as fast as the start": results[0].seconds >= 3 * results[-1].seconds}


if __name__ == "__main__":
    parts = {"train": train, "link": link, "contest": contest}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    targets = parts[sys.argv[1]]()
    for target, met in targets.items():
        print(f"{target}:", "met" if met else "MISSED")
    sys.exit(not all(targets.values()))
