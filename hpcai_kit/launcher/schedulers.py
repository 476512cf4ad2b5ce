"""The ways to get nodes. To add a scheduler, subclass `batch.scheduler.BatchScheduler` and list it here."""

from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

from hpcai_kit.base.errors import KitError
from hpcai_kit.records import RunRecord

if TYPE_CHECKING:
    from hpcai_kit.launcher.sites import Site

_MODULES = {"local": "local", "slurm": "batch.slurm", "pbs": "batch.pbs", "held": "reservations"}
SCHEDULERS = tuple(name for name in _MODULES if name != "held")  # what a site may name


class Scheduler(Protocol):
    def submit(self, record: RunRecord, site: "Site") -> None:
        """Have the run started, and return without waiting for that."""

    def check(self, record: RunRecord) -> str | None:
        """Why the run is queued, if it is. If whatever should run it is gone, end the run and say why."""

    def cancel(self, record: RunRecord) -> None:
        """Give back the nodes of a run that has just been marked as cancelled."""

    def script(self, record: RunRecord) -> str | None:
        """The batch script, if there is one."""


def named(name: str) -> Scheduler:
    if name not in _MODULES:
        raise KitError(f"This version of hpcai-kit does not know the scheduler {name!r}.")
    module = import_module(f"hpcai_kit.launcher.{_MODULES[name]}")
    return cast(Scheduler, getattr(module, "SCHEDULER", module))


def of(record: RunRecord) -> Scheduler:
    return named(record.info.scheduler)
