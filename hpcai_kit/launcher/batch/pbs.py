"""PBS, through the kit's own submitit plug-in."""

import os
import shutil

import submitit

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.units import parse_time
from hpcai_kit.launcher.batch import pbs_states
from hpcai_kit.launcher.batch.container import python_command
from hpcai_kit.launcher.batch.pbs_executor import PbsExecutor
from hpcai_kit.launcher.batch.queue import Entry, ask
from hpcai_kit.launcher.batch.scheduler import BatchScheduler, cores_per_node, hiding, job_name, set_up_lines
from hpcai_kit.launcher.node import mpi_commands
from hpcai_kit.launcher.sites import Site
from hpcai_kit.records import RunInfo, RunRecord

# mpiexec gives this value to every node. A job that PBS runs again keeps its id, so that would not do.
_MARK_THE_ATTEMPT = 'export HPCAI_ATTEMPT="$PBS_JOBID-$(date +%s)"'


class Pbs(BatchScheduler):
    name, submit_command, cancel_command = "PBS", "qsub", "qdel"

    def executor(self, record: RunRecord, site: Site) -> submitit.Executor:
        info, per_node = record.info, record.info.ranks_per_node
        if site.qos:
            raise UsageError(
                "PBS has no `qos`. Put the site's own resource under [options], such as job_priority."
            )
        on_gpus = info.device == "cuda"
        executor = PbsExecutor(self.folder(record), python=python_command(record, site))
        executor.update_parameters(
            name=job_name(info),
            timeout_min=(info.time_limit or 0) / 60,
            nodes=info.nodes,
            cpus_per_task=cores_per_node(info, site),
            gpus_per_node=per_node if on_gpus else 0,
            mem_gb=site.memory_per_rank and site.memory_per_rank * per_node / 1024,
            account=site.account,
            queue=site.reservation or site.partition,  # in PBS a reservation is a queue
            rerun=bool(info.requeue),
            mpi=site.mpi,
            environment_file=str(record.environment_file),
            chunk={"mpiprocs": per_node, "gpu_type": on_gpus and site.gpu_type},
            resources={name: str(value) for name, value in site.options.items()},
            setup=[*set_up_lines(site), _MARK_THE_ATTEMPT, f"export NCPUS={cores_per_node(info, site)}"],
        )
        return executor

    def query(self, jobs: set[str]) -> dict[str, Entry]:
        return pbs_states.query(jobs)

    def partitions(self) -> list[str] | None:
        lines = ask("qstat", "-Q", "-f")
        return None if lines is None else [line.split()[1] for line in lines if line.startswith("Queue:")]

    def attempt(self) -> str:
        return os.environ["HPCAI_ATTEMPT"]

    def seconds_left(self) -> int | None:
        for job in pbs_states.parse("\n".join(ask("qstat", "-f", os.environ["PBS_JOBID"]) or [])).values():
            if limit := job.get("Resource_List.walltime"):
                return parse_time(limit) - parse_time(job.get("resources_used.walltime", "0"))
        return None

    def requeue(self, record: RunRecord) -> bool:
        """Only operators may use `qrerun`. So the same script is submitted again, to follow this job."""
        this, folder = os.environ["PBS_JOBID"], self.folder(record)
        script = next(folder.glob("*_submission.sh"))
        with hiding(list(filter(self.stays_behind, os.environ))):
            lines = ask("qsub", "-W", f"depend=afterany:{this}", str(script))
        if not lines:
            return False
        shutil.copy(folder / f"{this}_submitted.pkl", folder / f"{lines[-1]}_submitted.pkl")
        record.note("submitted", job=lines[-1])
        ask("qdel", this)
        return True

    def mpi_command(self, info: RunInfo) -> list[str]:
        return mpi_commands.mpiexec(info.mpi, info.ranks, info.ranks_per_node)


SCHEDULER = Pbs()
