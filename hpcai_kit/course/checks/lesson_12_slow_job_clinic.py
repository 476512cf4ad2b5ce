"""Checks for exercises/12_slow_job_clinic."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hpcai_kit.course.clinic import FAULTS
from hpcai_kit.course.judging import on_ranks
from hpcai_kit.course.tasks import Mistake, Task
from hpcai_kit.diagnosis.findings import CAUSES
from hpcai_kit.measure.meter import Meter

STEPS = [  # each rank's seconds of loading and of computing
    ([0.01, 0.01, 0.01, 0.01], [0.20, 0.21, 0.45, 0.19]),
    ([0.01, 0.30, 0.02], [0.22, 0.20, 0.21]),
    ([0.12, 0.01, 0.02, 0.10], [0.20, 0.31, 0.20, 0.30]),
]


def judge_slow_rank(slow_rank: Callable[[list[float], list[float], list[float]], Any]) -> str:
    for loading, computing in STEPS:
        busy = [a + b for a, b in zip(loading, computing, strict=True)]
        waiting = [round(max(busy) - own + 0.01, 2) for own in busy]
        answer = slow_rank(list(loading), list(computing), list(waiting))
        if not isinstance(answer, Integral | Tensor) or not 0 <= int(answer) < len(busy):
            raise Mistake(f"It returned `{answer!r}`. Return the rank's number, and not its time.")
        if (rank := int(answer)) != busy.index(max(busy)):
            why = "Loading and computing both make a rank late. Which rank has nobody to wait for?"
            if waiting[rank] == max(waiting) and computing[rank] < max(computing):
                why = "That rank waits longest: it is the victim."
            raise Mistake(f"It chose rank {rank}. {why}\n\n{loading=}\n{computing=}\n{waiting=}")
    return "It found the late rank, whether that was slow to load, slow to compute, or a little of both."


_LOOK_AGAIN = {  # by the cause that is really there
    "uneven_work": "One rank computes for longer. Compare the ranks' numbers of samples.",
    "straggler": "One rank computes for longer. Has it more samples to explain that?",
    "data_starved": "Look at what the late rank does before its forward pass.",
    "communication_bound": "Both ranks finish computing together. What do they both do next?",
}


def judge_waiting_room(diagnoses: Callable[[], Any]) -> str:
    given = diagnoses()
    for name, (cause, ranks) in FAULTS.items():
        answer = given.get(name) if isinstance(given, Mapping) else None
        if not (
            isinstance(answer, tuple | list)
            and len(answer) == 2
            and isinstance(answer[1], tuple | list | set)
        ):
            raise Mistake(f'Give {name} a cause and a list of ranks, as in `"{name}": ("straggler", [0])`.')
        if answer[0] not in CAUSES:
            raise Mistake(f"`{answer[0]!r}` is not one of the causes: check its spelling.")
        if answer[0] != cause:
            raise Mistake(f"{name} is not `{answer[0]}`. {_LOOK_AGAIN[cause]}")
        if set(answer[1]) != set(ranks):
            why = (
                "A rank that only waits is not at fault."
                if len(ranks) == 1
                else "Does either rank escape it?"
            )
            raise Mistake(f"{name}'s cause is right, but not its ranks. {why}")
    return "All four causes are right, and so are their ranks."


RANKS, PARTS = 2, 4


def _model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))


def _micro_batches(rank: int) -> list[tuple[Tensor, Tensor]]:
    numbers = torch.randn(PARTS, 5, 10, generator=torch.Generator().manual_seed(rank))
    return [(part[:, :8], part[:, 8:]) for part in numbers]


def _gradients(model: nn.Module) -> Tensor:
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()]
    )


def _try_step(accumulate: Callable[..., Any]) -> tuple[Any, Tensor, dict[str, dict[str, int]]]:
    model, batches, meter = DistributedDataParallel(_model()), _micro_batches(dist.get_rank()), Meter()
    for _ in range(2):  # DDP's first steps also agree on the order of its buckets
        model(batches[0][0]).sum().backward()
    model.zero_grad()
    with meter.step():
        loss = accumulate(model, batches)
    return loss, _gradients(model), meter.summary.collectives


def judge_talkative(accumulate: Callable[..., Any]) -> str:
    results, model = on_ranks(_try_step, accumulate, ranks=RANKS), _model()
    inputs, targets = map(torch.cat, zip(*(b for r in range(RANKS) for b in _micro_batches(r)), strict=True))
    expected = F.mse_loss(model(inputs), targets)
    expected.backward()
    if not torch.equal(results[0][1], results[1][1]):
        raise Mistake("The ranks' gradients differ: the last micro-batch must be outside `no_sync`.")
    if not torch.allclose(results[0][1], _gradients(model), atol=1e-5):
        raise Mistake(
            "The gradients have changed. Each micro-batch's loss counts once, divided by their number."
        )
    for loss, _, _ in results:
        if not isinstance(loss, Real | Tensor) or not math.isclose(loss, expected.item(), rel_tol=1e-4):
            raise Mistake(f"It returned {loss}, and the mean loss over all ranks is {expected.item():.5f}.")
    calls = results[0][2]
    count, times = sum(c["calls"] for c in calls.values()), sum(c["bytes"] for c in calls.values())
    times //= results[0][1].nbytes
    listed = " and ".join(f"{c['calls']} × {op}" for op, c in calls.items())
    if times > 1:
        raise Mistake(f"The answer is right, but it sends the gradients {times} times. It makes {listed}.")
    if count > 2:
        raise Mistake(f"The gradients are sent once. But it makes {listed}, and each makes the ranks meet.")
    return f"The same gradients and loss, from {listed}."


def judge_share_out(share_out: Callable[[list[int], int], Any]) -> str:
    dice, worst = random.Random(1), 0.0
    for count, ranks in [(16, 2), (30, 4), (61, 8), (200, 16)]:
        sizes = [min(2500, round(100 + dice.expovariate(1 / 700))) for _ in range(count)]
        shares = share_out(list(sizes), ranks)
        if (
            not isinstance(shares, Sequence)
            or len(shares) != ranks
            or any(isinstance(s, Real) for s in shares)
        ):
            raise Mistake(f"Return one list for each of the {ranks} ranks.")
        if sorted(int(place) for share in shares for place in share) != list(range(count)):
            raise Mistake(f"Each place in `sizes`, 0 to {count - 1}, must be used exactly once.")
        loads = [sum(sizes[place] for place in share) for share in shares]
        worst = max(worst, excess := max(loads) * ranks / sum(loads) - 1)
        if excess > 0.05:
            why = "Equal numbers are not equal work: go by the sizes, and place the largest first."
            raise Mistake(
                f"With {count} meshes on {ranks} ranks, the busiest has {excess:.0%} more than the average. "
                f"{why}\n\nThe ranks' totals: {loads}"
            )
    return f"On 2 to 16 ranks, the busiest has at most {worst:.1%} more than the average."


TASKS = {
    "slow_rank": Task("Who is everyone waiting for?", judge_slow_rank),
    "waiting_room": Task("The waiting room", judge_waiting_room),
    "talkative": Task("Fix a talkative job", judge_talkative),
    "share_out": Task("Fix uneven work", judge_share_out),
}
