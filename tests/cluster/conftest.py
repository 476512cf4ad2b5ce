import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpcai_kit.launcher.batch import pbs, slurm

HERE = Path(__file__).parent
CLIENTS = ["sbatch", "srun", "squeue", "scancel", "sacct", "sinfo", "scontrol"]


class Cluster:
    scheduler, submit, query = "slurm", "sbatch", "squeue"

    def __init__(self, home, accounting):
        self.home, self.accounting = home, accounting
        self.site = home / "site.toml"
        self.path = os.environ["PATH"]  # without the wrappers below, for use inside the cluster

    def on(self, host, *command, **options):
        done = subprocess.run([self.home / "on", host, *command], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def jobs(self):
        """The ids of the jobs that are waiting, running or not yet cleaned up."""
        return self.on("login", "squeue", "--noheader", "--format=%i").split()

    def site_with(self, lines):
        file = self.home / "changed.toml"
        file.write_text(self.site.read_text() + lines)
        return file

    def calls(self, client):
        return (self.home / "calls").read_text().split().count(client)

    def install(self, client, command):
        """The tests' process is not on the login host. This runs a client for it, and counts the calls."""
        wrapper = self.home / "bin" / client
        wrapper.write_text(f'#!/bin/bash\necho {client} >> {self.home}/calls\n{command} "$@"\n')
        wrapper.chmod(0o755)

    def install_clients(self):
        for client in CLIENTS:
            real_path = f'PATH="${{PATH#{self.home}/bin:}}"'
            self.install(client, f"{real_path} exec {self.home}/on login {shutil.which(client)}")

    def cancel(self, job):
        subprocess.run([self.home / "on", "login", "scancel", job], capture_output=True)


class PbsCluster(Cluster):
    """The same two nodes, under the stand-ins for PBS. There, accounting means job history."""

    scheduler, submit, query = "pbs", "qsub", "qstat"

    def install_clients(self):
        self.site.write_text(self.site.read_text().replace('"slurm"', '"pbs"'))
        (self.home / "anchor").write_text(str(os.getpid()))
        if self.accounting:
            (self.home / "history").touch()
        for client in ("qsub", "qstat", "qdel", "ssh"):
            stand_in = f"{sys.executable} {HERE}/pbs/mock.py {client}"
            self.install(client, f"PBS_SERVER_HOME={self.home} exec {stand_in}")
        self.install("mpiexec", f"exec {Path(sys.executable).parent}/mpiexec")

    def jobs(self):
        listing = subprocess.run([self.home / "bin/qstat"], capture_output=True, text=True, check=True)
        return re.findall(r"Job Id: (\S+)", listing.stdout)

    def cancel(self, job):
        subprocess.run([self.home / "bin/qdel", job], capture_output=True)


@pytest.fixture(scope="module")
def running_cluster(request, tmp_path_factory, missing):
    """Slurm, unless a test's indirect parameter is "pbs", "slurm+accounting" or "pbs+accounting"."""
    scheduler, _, accounting = getattr(request, "param", "slurm").partition("+")
    accounting = accounting or os.environ.get("ACCOUNTING") == "1"  # as for `make cluster`
    home = tmp_path_factory.mktemp("cluster")
    env = {**os.environ, "ACCOUNTING": str(int(scheduler == "slurm" and bool(accounting)))}
    up = subprocess.run([HERE / "up.sh", home], capture_output=True, text=True, env=env)
    if up.returncode:
        missing(up.stderr.strip())
    (home / "bin").mkdir()
    (home / "calls").touch()
    cluster = {"slurm": Cluster, "pbs": PbsCluster}[scheduler](home, bool(accounting))
    cluster.install_clients()
    yield cluster
    subprocess.run([HERE / "down.sh", home], check=True, capture_output=True)


@pytest.fixture
def cluster(running_cluster, monkeypatch, tmp_path):
    """The practice cluster, idle, as the configured site."""
    monkeypatch.setenv("PATH", f"{running_cluster.home}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("HPCAI_SITE", str(running_cluster.site))
    monkeypatch.setenv("HPCAI_RUNS", str(tmp_path / "runs"))
    monkeypatch.setattr(slurm, "SCHEDULER", slurm.Slurm())  # each cluster numbers its jobs from 1
    monkeypatch.setattr(pbs, "SCHEDULER", pbs.Pbs())
    yield running_cluster
    for job in running_cluster.jobs():
        running_cluster.cancel(job)
    deadline = time.monotonic() + 30
    while running_cluster.jobs() and time.monotonic() < deadline:
        time.sleep(0.2)
