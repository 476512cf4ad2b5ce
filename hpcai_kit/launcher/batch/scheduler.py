"""What Slurm and PBS have in common: submitting through submitit, and a true account of the job."""

import os
import re
import shlex
import shutil
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import submitit

from hpcai_kit.base.errors import KitError, UsageError
from hpcai_kit.launcher.batch.queue import Entry, Queue, try_command
from hpcai_kit.launcher.node.job_server import InJob, serve_job
from hpcai_kit.launcher.node.mpi_commands import OF_A_TASK
from hpcai_kit.launcher.sites import Site
from hpcai_kit.records import Outcome, RunInfo, RunRecord

_FILE_DELAY = 5.0  # seconds that a shared file system may take to show what an ended job wrote
# A kernel under JupyterHub is itself in a job. That job's settings, and the hub's token, must stay behind.
_OF_THIS_JOB = re.compile(
    r"SLURM_(?!CONF|CLUSTERS)|SLURMD_|SRUN_|SBATCH_|PBS_(?!CONF|DEFAULT|EXEC|SERVER)|SUBMITIT_|PALS_"
    r"|JUPYTERHUB_|JPY_|JUPYTER_TOKEN|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_env_lock = threading.Lock()


@contextmanager
def hiding(names: list[str]) -> Iterator[None]:
    """submitit runs the submitting command in this process's own environment."""
    with _env_lock:
        hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
        try:
            yield
        finally:
            os.environ.update(hidden)


def job_name(info: RunInfo) -> str:
    return "hpcai-" + re.sub(r"[^A-Za-z0-9_.-]+", "-", info.name)[:40]


def cores_per_node(info: RunInfo, site: Site) -> int:
    return info.ranks_per_node * max(site.cores_per_rank, info.threads or 1)


def set_up_lines(site: Site) -> list[str]:
    return [*site.setup, *(f"export {name}={shlex.quote(value)}" for name, value in site.env.items())]


def job_id(record: RunRecord) -> str | None:
    submitted = record.last(None, "submitted")
    return str(submitted["job"]) if submitted else None


class BatchScheduler(InJob):
    name: str
    submit_command: str
    cancel_command: str

    def __init__(self) -> None:
        self.queue = Queue(self.query)

    @abstractmethod
    def executor(self, record: RunRecord, site: Site) -> submitit.Executor:
        """Set up for this run, with one task on each node."""

    @abstractmethod
    def query(self, jobs: set[str]) -> dict[str, Entry]:
        """Whatever the scheduler will say of these jobs."""

    @abstractmethod
    def partitions(self) -> list[str] | None:
        """The names of the partitions or queues, or None if the scheduler does not answer."""

    def stays_behind(self, variable: str) -> bool:
        return bool(_OF_THIS_JOB.match(variable) or OF_A_TASK.match(variable))

    def folder(self, record: RunRecord) -> Path:
        return record.folder / self.name.lower()

    def submit(self, record: RunRecord, site: Site) -> None:
        if not shutil.which(self.submit_command):
            raise UsageError(
                f"The site {site.name!r} uses {self.name}, but this machine has no `{self.submit_command}`. "
                'Work on the cluster\'s login node, or pass site="local".'
            )
        if re.search(r"[\\%\n']", str(record.folder)):
            raise UsageError(
                f"A job cannot write to {record.folder.parent}: the path holds a backslash, a percent sign, "
                "an apostrophe or a line break. Set HPCAI_RUNS to another folder."
            )
        executor = self.executor(record, site)
        try:
            with hiding(list(filter(self.stays_behind, os.environ))):
                job = executor.submit(serve_job, str(record.folder))
        except submitit.core.utils.FailedJobError as error:
            said = "; ".join(
                re.sub(r"^\w+: (error: )?", "", line) for line in str(error).strip().splitlines()
            )
            raise UsageError(f"{self.name} refused the job: {said}. Check the site file.") from None
        record.note("submitted", job=job.job_id)
        self.queue.expect_change(job.job_id)

    def check(self, record: RunRecord, waiting: bool) -> str | None:
        job, allocated = job_id(record), record.last(None, "allocated")
        entry = self.queue.look_up(job) if job else None
        if entry is None:
            return None if allocated else f"waiting for {self.name} to answer"
        # The folder is newer than our last word of the job. But a job that may be requeued can wait again.
        has_started = allocated and (not record.info.requeue or time.time() - allocated["time"] < 5)
        if entry.phase == "suspended" or (entry.phase == "waiting" and not has_started):
            return entry.words
        if entry.phase == "hopeless" and not has_started:
            if not waiting:
                return f"it can never start: {entry.words}"
            report = f"{self.name} job {job} could never start, and was cancelled: {entry.words}."
            record.end(Outcome("failed", "never_starts", report=report))
            self.cancel(record)
        elif entry.phase == "ended":
            may_have_written = entry.cause in (None, "lost") or record.info.requeue
            if not may_have_written or time.monotonic() - entry.first_seen > _FILE_DELAY:
                record.end(self._why_it_ended(record, f"{self.name} job {job} {entry.words}", entry.cause))
        return None

    def _why_it_ended(self, record: RunRecord, words: str, cause: str | None) -> Outcome:
        if cause == "cancelled":
            return Outcome("cancelled", report=words)
        logs = sorted(self.folder(record).glob("*_log.out"))
        if cause in (None, "lost") and not logs:
            doubt = "unless it was cancelled while it waited, its nodes" if cause else "its nodes probably"
            report = (
                f"{words} It wrote nothing, so {doubt} cannot see {record.folder.parent}. "
                "Set `runs` in the site file to a folder on a shared file system."
            )
            return Outcome("failed", cause or "folder_not_shared", report=report)
        if cause in (None, "lost"):
            tails = [line for log in logs[:2] for line in log.read_text(errors="replace").splitlines()[-12:]]
            words = "\n".join([words, *tails])
        return Outcome("failed", cause or "lost", report=words)

    def cancel(self, record: RunRecord) -> None:
        if job := job_id(record):
            done = try_command(self.cancel_command, job)
            if done is None or (done.returncode and not re.search("finished|unknown", done.stderr, re.I)):
                raise KitError(f"Could not cancel {self.name} job {job}. Try `{self.cancel_command} {job}`.")

    def script(self, record: RunRecord) -> str | None:
        file = next(self.folder(record).glob("*_submission.sh"), None)
        return file.read_text() if file else None
