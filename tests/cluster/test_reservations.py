"""Held nodes, and the reports of a local launch across them."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import hpcai_kit as hk

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.parametrize("running_cluster", ["slurm", "pbs"], indirect=True),
]


def who():
    dist.barrier()
    return socket.gethostname(), os.getpid(), os.environ.get("LATER"), os.environ.get("MY_TOKEN")


def test_one_job_serves_many_launches_and_survives_their_failures(cluster, monkeypatch, until):
    submitted = cluster.calls(cluster.submit)
    with hk.reserve(nodes=2, time="5m") as held:
        monkeypatch.setenv("LATER", "yes")
        monkeypatch.setenv("MY_TOKEN", "secret")
        first = hk.launch(who, ranks=2).results
        assert [(host, *rest) for host, _, *rest in first] == [("node1", "yes", None), ("node2", "yes", None)]
        assert 0 < held.seconds_left < 300 and "held for another" in repr(held)

        for fail, words in [
            (lambda: 1 / 0, "Rank 1 failed first, with ZeroDivisionError"),
            (lambda: os.kill(os.getpid(), signal.SIGSEGV), "Rank 1 was killed by SIGSEGV"),
            (lambda: dist.all_reduce(torch.ones(1)), "rank 1 called all_reduce"),
            (lambda: None, "rank 1 returned"),
            (signal.pause, "rank 0 waits in barrier for rank 1"),
        ]:
            with pytest.raises(hk.RunFailed, match=words):
                hk.launch(lambda f=fail: f() if dist.get_rank() else dist.barrier(), ranks=2, stall_timeout=3)

        over_mpi = hk.launch(lambda: (dist.get_backend()[:3], *who()[:1]), ranks=4, backend="mpi").results
        assert over_mpi == [("mpi", host) for host in ("node1", "node1", "node2", "node2")]

        blocker, waiting = hk.submit(signal.pause, ranks=1), hk.submit(who, ranks=4)
        until(lambda: blocker.state == "running")
        assert waiting.status() == ("queued", "the allocation takes one run at a time")
        blocker.cancel()
        assert [host for host, *_ in waiting.wait().results] == ["node1", "node1", "node2", "node2"]
        assert not {pid for _, pid, *_ in first} & {pid for _, pid, *_ in waiting.results}
        assert hk.launch(socket.gethostname, ranks=1, site="local").results == [socket.gethostname()]
        with pytest.raises(hk.UsageError, match="only 2 are held"):
            hk.launch(who, nodes=3)
        with pytest.raises(hk.UsageError, match="held already"):
            hk.reserve(nodes=1)
        assert hk.reserve(nodes=2) is held
    until(lambda: not cluster.jobs(), 3)
    assert cluster.calls(cluster.submit) == submitted + 1
    shutil.rmtree(held.job.folder)  # as `hpcai runs clean` would
    assert hk.launch(socket.gethostname, ranks=1).results == [socket.gethostname()]


def test_a_run_folder_that_held_nodes_cannot_see_is_named(cluster, tmp_path):
    code = (
        "import os, hpcai_kit as hk; hk.reserve(nodes=2)\n"
        f"os.environ['HPCAI_RUNS'] = '{tmp_path}/own'\n"
        "os.system('mkdir $HPCAI_RUNS; mount -t tmpfs tmpfs $HPCAI_RUNS'); hk.launch(print, ranks=2)"
    )
    done = subprocess.run(["unshare", "--mount", sys.executable, "-c", code], capture_output=True, text=True)
    assert f"The allocated nodes cannot see {tmp_path}/own" in done.stderr


def test_idle_nodes_are_given_back(cluster, until):
    held = hk.reserve(nodes=2, idle="2s")
    until(lambda: not cluster.jobs())
    assert "without a launch" in repr(held) and not held.active
    run = hk.launch(socket.gethostname)
    assert run.results == ["node1", "node2"] and "queues by itself" in run.record.info.notes[0]
    held.release()
    assert hk.launch(print, ranks=1).record.info.notes == []


def test_the_nodes_of_a_killed_kernel_are_given_back(cluster, until, monkeypatch):
    monkeypatch.setenv("HPCAI_ABANDONED_AFTER", "8")
    code = (
        "import os, hpcai_kit as hk; hk.reserve(nodes=2); hk.launch(print, ranks=2); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9 and cluster.jobs()
    until(lambda: not cluster.jobs())
    assert "kernel has ended" in hk.open_run("reservation").record.outcome.report
