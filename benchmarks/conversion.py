"""Converting a file in Criteo's format at 300,000 and at 3 million generated rows, and reading a share of it.

    .venv/bin/python benchmarks/conversion.py [FOLDER]

It needs Linux and 1.5 GB of disk. The text files are kept in FOLDER, if given, for the next time.
Exits with 1 if a target is missed.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from hpcai_kit.dlrm.data import generated, open_table

SIZES, RANKS = (300_000, 3_000_000), 8


def measured(work, *args):
    """Seconds, MiB of memory added at the peak, and MiB read from the disk."""
    process = psutil.Process()
    memory, read, began = process.memory_info().rss, process.io_counters().read_bytes, time.perf_counter()
    work(*args)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, (peak - memory) / 2**20, (process.io_counters().read_bytes - read) / 2**20


def alone(work, *args):
    """In a new process, because a peak never falls."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measured, (work, *args))


def with_pandas(file):
    pd.read_csv(file, sep="\t", header=None)


def one_share(rows):
    rows.share(1, RANKS).tensors()


def one_batch(rows):
    rows[np.random.default_rng(0).integers(len(rows), size=1024)]


def cold(work, rows):
    """MiB that come from the disk, with nothing in the page cache."""
    with (rows.folder / "rows.bin").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return alone(work, rows)[2]


def main(folder: Path) -> bool:
    files, costs = [folder / f"generated-{rows}.tsv" for rows in SIZES], []
    for rows, file in zip(SIZES, files, strict=True):
        if not file.exists():
            alone(generated.write_criteo, file, rows)
        seconds, memory, _ = alone(open_table, file)
        costs.append((seconds, memory))
        print(
            f"{rows:>9,} rows, {file.stat().st_size / 2**20:.0f} MiB of text: {seconds:.1f} s, "
            f"{memory:.0f} MiB at the peak; from the cache {alone(open_table, file)[0] * 1000:.0f} ms"
        )
    seconds, memory, _ = alone(with_pandas, files[0])
    print(f"pandas.read_csv alone, {SIZES[0]:,} rows: {seconds:.1f} s, {memory:.0f} MiB at the peak")

    rows = open_table(files[1]).train
    stored = (rows.folder / "rows.bin").stat().st_size / 2**20
    share, due = cold(one_share, rows), stored * len(rows) / SIZES[1] / RANKS
    print(f"of {stored:.0f} MiB, one of {RANKS} shares reads {share:.1f}", end="; ")
    print(f"1,024 random rows read {cold(one_batch, rows):.1f}")
    ratios = {
        "time for 10 times the rows": (costs[1][0] / costs[0][0], 12),
        "memory for 10 times the rows": (costs[1][1] / costs[0][1], 1.5),
        "bytes read for a share, over its size": (share / due or float("nan"), 1.2),  # nan: no disk was seen
    }
    for name, (ratio, most) in ratios.items():
        print(f"{name:<38} {ratio:5.2f}  (target: at most {most})", "met" if ratio <= most else "MISSED")
    return all(ratio <= most for ratio, most in ratios.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as scratch:
        os.environ["HPCAI_CACHE"] = scratch
        sys.exit(not main(Path(sys.argv[1] if sys.argv[1:] else scratch)))
