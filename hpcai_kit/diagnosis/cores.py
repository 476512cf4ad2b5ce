"""Causes that show in what the ranks got from their CPU cores."""

from collections.abc import Collection, Iterator, Sequence
from statistics import fmean

from hpcai_kit.base.units import counted, format_ranks, number
from hpcai_kit.diagnosis.findings import Finding
from hpcai_kit.measure.telemetry.reading import RankTelemetry

QUEUEING = 0.2  # of the time; Gloo's own threads cause some on any full machine
WITHHELD = 0.15  # of the time


def cores_of(rank: RankTelemetry) -> frozenset[int]:
    return frozenset(next((s["cores"] for s in reversed(rank.samples) if "cores" in s), ()))


def workers_queue(ranks: Sequence[RankTelemetry]) -> bool:
    """Whether loader workers wait for a core for half as long as they run on one."""
    return any(
        (rank.rate("workers_wait_s") or 0) > max(QUEUEING, (rank.rate("workers_cpu_s") or 0) / 2)
        for rank in ranks
    )


def withheld(ranks: Sequence[RankTelemetry]) -> Iterator[Finding]:
    """Cores that are there, but that a quota or a hypervisor keeps from the job."""
    # Both counters add up over the cores.
    for key, evidence, remedy in [
        (
            "quota_throttled_s",
            "A CPU quota{quota} stopped the job for {share:.0%} of the time.",
            "Ask for more cores, or use no more threads and loader workers than the quota has cores.",
        ),
        (
            "cores_steal_s",
            "The machine is a virtual one, and its host took the cores away for {share:.0%} of the time.",
            "Run on a machine whose cores are not shared.",
        ),
    ]:
        shares = {rank.rank: (rank.rate(key) or 0) / max(1, len(cores_of(rank))) for rank in ranks}
        if held := [rank for rank in ranks if shares[rank.rank] >= WITHHELD]:
            share, quota = min(1.0, max(shares.values())), held[0].machine.get("cpu_quota")
            text = evidence.format(share=share, quota=f" of {number(quota)} cores" if quota else "")
            yield Finding("throttled", [rank.rank for rank in held], text, remedy, share)
            return


def oversubscribed(ranks: Sequence[RankTelemetry], explained: Collection[int] = ()) -> Iterator[Finding]:
    """Linux counts the time for which a thread was ready to run, and had no core."""
    waits = {rank.rank: rank.rate("main_wait_s") or 0.0 for rank in ranks if rank.rank not in explained}
    queueing = [rank for rank in ranks if waits.get(rank.rank, 0) >= QUEUEING]
    if not queueing:
        return
    share = min(1.0, max(waits.values()))
    worst = max(queueing, key=lambda rank: waits[rank.rank])
    cores = cores_of(worst)
    sharing = [rank for rank in ranks if rank.host == worst.host and cores_of(rank) & cores]
    evidence = f"Rank {worst.rank} was ready to run, but had no core, for {share:.0%} of the time."
    place = f"{counted(len(cores), 'core')}"
    ours = sum((rank.rate("cpu_s") or 0) + (rank.rate("workers_cpu_s") or 0) for rank in sharing)
    strangers = (worst.rate("cores_busy_s") or 0) - ours
    if at_fault := [rank for rank in ranks if rank.rank in waits and is_greedy(rank, ranks)]:
        evidence += (
            f" The threads and loader workers of {format_ranks([rank.rank for rank in at_fault])} want "
            f"{number(fmean(map(_wanted, at_fault)))} cores{' each' * (len(at_fault) > 1)}, "
            f"and there {'is' if len(cores) == 1 else 'are'} {place} for {counted(len(sharing), 'rank')}."
        )
        evidence += " Its other threads did some work meanwhile, so a fix may gain less than that."
        remedy = (
            "Keep ranks × (threads + loader workers) within the cores: set `OMP_NUM_THREADS` or call "
            "`torch.set_num_threads`, lower `num_workers`, or ask for more cores."
        )
    elif len(sharing) > len(cores) > 0:
        evidence += f" {len(sharing)} ranks may use only {place} between them."
        remedy = (
            "Give each rank cores of its own: ask for more with `--cpus-per-task`, check how `srun` or "
            "`mpiexec` binds the ranks, or start fewer."
        )
    elif strangers >= QUEUEING:
        evidence += f" Other programs used {number(strangers)} of its {place}."
        remedy = "Stop what else runs there, or ask for cores that are the job's alone."
    else:
        remedy = "Ask for more cores, and leave one spare for communication and loading."
    yield Finding("cpu_oversubscribed", [rank.rank for rank in at_fault or queueing], evidence, remedy, share)


def is_greedy(rank: RankTelemetry, ranks: Sequence[RankTelemetry]) -> bool:
    """Whether it wants well over its share of the cores that it may use."""
    peers = sum(other.host == rank.host and bool(cores_of(other) & cores_of(rank)) for other in ranks)
    return _wanted(rank) > 1.5 * max(1, len(cores_of(rank)) / max(1, peers))


def _wanted(rank: RankTelemetry) -> float:
    """Cores that it would use, if it never had to queue."""
    return sum(rank.rate(key) or 0 for key in ("cpu_s", "wait_s", "workers_cpu_s", "workers_wait_s"))
