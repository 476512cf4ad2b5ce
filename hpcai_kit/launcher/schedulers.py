"""The ways to get nodes. To add one, subclass `BatchScheduler` and list it in `site_file.SCHEDULERS`."""

from importlib import import_module
from typing import Protocol, cast

from hpcai_kit.base.errors import KitError
from hpcai_kit.launcher.site_file import SCHEDULERS
from hpcai_kit.launcher.sites import Site
from hpcai_kit.records import RunRecord

_MODULES = SCHEDULERS | {"held": "reservations"}


class Scheduler(Protocol):
    def submit(self, record: RunRecord, site: Site) -> None:
        """Have the run started, and return without waiting for that."""

    def check(self, record: RunRecord, waiting: bool) -> str | None:
        """Why the run is queued, if it is. If whatever should run it is gone, end the run and say why.

        A job that can never start is cancelled only if someone is `waiting` for it.
        """

    def cancel(self, record: RunRecord) -> None:
        """Release the nodes of a run that has just been marked as cancelled."""

    def script(self, record: RunRecord) -> str | None:
        """The batch script, if there is one."""


def named(name: str) -> Scheduler:
    if name not in _MODULES:
        raise KitError(f"This version of hpcai-kit does not know the scheduler {name!r}.")
    module = import_module(f"hpcai_kit.launcher.{_MODULES[name]}")
    return cast(Scheduler, getattr(module, "SCHEDULER", module))


def of(record: RunRecord) -> Scheduler:
    return named(record.info.scheduler)
