"""A stall warns, a proven deadlock ends the run, and slowness alone never does."""

import gc
import os
import signal
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hpcai_kit as hk
from hpcai_kit.launcher.node import tracebacks


def mismatched():
    dist.barrier()
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(4))
    else:
        dist.broadcast(torch.ones(4), src=0)


def returns_early():
    for _ in range(300 + (dist.get_rank() > 0)):  # more than the flight recorder keeps
        dist.all_reduce(torch.ones(1))


def never_joins():
    if dist.get_rank() > 0:
        dist.barrier()


def never_joins_a_late_group():
    time.sleep(2)  # the heartbeat has by now seen this rank stand still, without the group
    group = dist.new_group()
    if dist.get_rank() > 0:
        dist.barrier(group)


def leaves_the_group():
    never_joins()
    dist.destroy_process_group()


def all_send_first():
    rank = dist.get_rank()
    dist.send(torch.ones(1), (rank + 1) % 3)
    dist.recv(torch.ones(1), (rank - 1) % 3)


def receives_while_others_meet():
    dist.barrier()
    if dist.get_rank() == 0:
        dist.irecv(torch.ones(1), 1).wait()
    dist.barrier()


def groups_in_different_orders():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if dist.get_rank() else reversed(groups):
        dist.all_reduce(torch.ones(1), group=group)


def one_more_batch():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(3 + dist.get_rank() // 2):
        model(torch.ones(2, 4)).sum().backward()


def slow_first_rank():
    if dist.get_rank() == 0:
        time.sleep(3)
    dist.barrier()


def slow_exchange():
    """Everyone waits in a receive at once, but each has its send on the way."""
    rank = dist.get_rank()
    time.sleep(2 * (rank == 0))
    sending = dist.isend(torch.ones(1), (rank + 1) % 3)
    dist.recv(torch.ones(1), (rank - 1) % 3)
    sending.wait()


def subgroup_goes_on():
    pair = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        time.sleep(2 * (dist.get_rank() == 1))
        dist.barrier(pair)


def from_anyone():
    if dist.get_rank() == 0:
        requests = [dist.irecv(torch.ones(1)) for _ in range(2)]
        for request in requests:
            request.wait()
    else:
        time.sleep(dist.get_rank())
        dist.send(torch.ones(1), 0)


def serves_on_a_thread():
    x = torch.ones(1)
    if dist.get_rank() == 0:
        threading.Thread(target=lambda: (dist.recv(x, 1), time.sleep(5), dist.send(x, 1))).start()
    elif dist.get_rank() == 1:
        dist.send(x, 0)
        dist.recv(x, 0)
    dist.barrier()


def gives_up_after_a_timeout():
    group = dist.new_group(timeout=timedelta(seconds=5))
    if dist.get_rank() > 0:
        with suppress(RuntimeError):
            dist.barrier(group)


def hangs_while_a_monitor_prints():
    def monitor():
        while True:
            print("memory ok", time.sleep(0.5))

    threading.Thread(target=monitor, daemon=True).start()
    signal.pause() if dist.get_rank() == 0 else dist.barrier()


DEADLOCKS = {
    mismatched: ["rank 0 called all_reduce of 4 × float", "ranks 1-2 called broadcast", "src=0)"],
    returns_early: ["rank 0 returned", "all_reduce for rank 0", "dist.all_reduce(torch.ones(1))"],
    never_joins: ["rank 0 returned", "barrier"],
    never_joins_a_late_group: ["rank 0 returned", "barrier"],
    leaves_the_group: ["returned while", "dist.barrier()"],
    all_send_first: ["ranks 0-2 wait for each other", "rank 2 waits in send to rank 0"],
    receives_while_others_meet: ["rank 0 waits in recv from rank 1", "barrier for rank 0"],
    groups_in_different_orders: ["ranks 0-2 wait for each other"],
    one_more_batch: [
        "ranks 0-1 returned",
        "rank 2 waits in all_reduce inside the backward pass",
        ".backward()",
    ],
}
SLOW_BUT_SOUND = [slow_first_rank, slow_exchange, subgroup_goes_on, from_anyone]
SLOW_BUT_SOUND += [serves_on_a_thread, gives_up_after_a_timeout]


@pytest.fixture(scope="module")
def runs():
    """They mostly sleep, so they can all do it at once."""
    started = {f: hk.submit(f, ranks=3, device="cpu", time="90s") for f in [*DEADLOCKS, *SLOW_BUT_SOUND]}
    yield started
    for run in started.values():
        run.cancel()


@pytest.mark.parametrize("function", DEADLOCKS)
def test_a_proven_deadlock_ends_the_run(runs, function):
    with pytest.raises(hk.RunFailed) as caught:
        runs[function].wait()
    assert caught.value.cause == "deadlock", caught.value
    for words in DEADLOCKS[function]:
        assert words in str(caught.value)


def test_the_rank_that_left_its_group_is_named(runs):
    """By its closed sockets, or by the others' wait: whichever is seen first."""
    with pytest.raises(hk.RunFailed, match="Rank 0 left the process group|Deadlock: rank 0 returned while"):
        runs[leaves_the_group].wait()


@pytest.mark.parametrize("function", SLOW_BUT_SOUND)
def test_slowness_is_no_deadlock(runs, function):
    assert runs[function].wait().state == "finished"


def test_output_does_not_hide_a_hang(until):
    run = hk.submit(hangs_while_a_monitor_prints, ranks=2, device="cpu")
    try:
        report = until(lambda: (run.record.last(None, "stall") or {}).get("report"))
    finally:
        run.cancel()
    assert "rank 1 waits in barrier for rank 0" in report


def test_a_stall_in_ddps_backward_pass_only_warns_and_the_warning_clears(tmp_path, until):
    def wait_for(name):
        while not (tmp_path / name).exists():
            time.sleep(0.05)

    def train():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(2, 4)).sum()
        if dist.get_rank() == 0:
            wait_for("saved")
        loss.backward()
        wait_for("done")

    run = hk.submit(train, ranks=2, device="cpu")
    warning = until(lambda: "waiting" in (detail := run.status()[1]) and detail)
    assert "rank 1 waits in all_reduce inside the backward pass for rank 0" in warning
    assert "loss.backward()" in warning and "rank 0 is busy" in warning and "in wait_for" in warning
    (tmp_path / "saved").touch()
    until(lambda: run.status() == ("running", ""))
    (tmp_path / "done").touch()
    assert run.wait().state == "finished"


def test_stall_timeout_counts_output_and_collectives_as_progress():
    def busy(sign_of_life):
        for _ in range(25):
            time.sleep(0.2)
            sign_of_life()

    def stopped():
        time.sleep(1)
        if dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()

    options = {"ranks": 2, "device": "cpu", "stall_timeout": 3}
    lively = [hk.submit(busy, sign, **options) for sign in (print, dist.barrier)]
    with pytest.raises(hk.RunFailed) as caught:
        hk.launch(stopped, **options)
    assert caught.value.cause == "stall"
    assert "rank 0 does not answer" in str(caught.value) and "rank 1 waits in barrier" in str(caught.value)
    assert [run.wait().state for run in lively] == ["finished"] * 2


def look_while_garbage_is_collected():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(1e-4)  # lets the main thread run, as freeing a tensor or a process group does

    def dive(depth):
        return dive(depth - 1) if depth else time.sleep(1e-5)

    def look(main):
        for turn in range(200):
            gc.set_threshold(2 + turn % 20)
            Garbage()
            places.add(tracebacks.locate(main)["where"])

    places, looking = set(), threading.Thread(target=look, args=[threading.get_ident()])
    looking.start()
    while looking.is_alive():
        dive(400)
    return places, gc.isenabled()


def test_seeing_where_a_rank_is_cannot_crash_it():
    ((places, collecting),) = hk.launch(look_while_garbage_is_collected, ranks=1, time="1m").results
    assert collecting and any("in dive" in place for place in places)
