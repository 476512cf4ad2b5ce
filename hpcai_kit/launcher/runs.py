"""`launch`, `submit` and `reserve`: the launcher, joined to its live view."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from hpcai_kit.base.errors import KitError, UsageError, for_jupyter
from hpcai_kit.launcher import Job, local, place, sites
from hpcai_kit.launcher.live import display as live
from hpcai_kit.launcher.live import html as run_html
from hpcai_kit.launcher.live import status as run_status
from hpcai_kit.launcher.placement import SiteName
from hpcai_kit.launcher.reservations import Reservation
from hpcai_kit.launcher.start import Options, start, start_reservation
from hpcai_kit.records import RunRecord

if TYPE_CHECKING:
    from hpcai_kit.measure.summary import Summary


class Run(Job):
    """A function running on ranks, now or earlier. All of it is kept in a folder, and outlives the kernel."""

    _shown_by_cell: str | None = None

    def wait(self, *, quiet: bool = False) -> Self:
        """Show progress and output until the run ends. Interrupting this leaves the run going."""
        self._wait(show=not quiet and self.record.outcome is None, cancel_if_interrupted=False)
        return self

    def _wait(self, show: bool, cancel_if_interrupted: bool) -> None:
        with ExitStack() as stack:
            try:
                refresh = stack.enter_context(live.watching(self)) if show else lambda: None
                for _ in self.watch():
                    refresh()
            except BaseException as error:
                if cancel_if_interrupted:
                    with suppress(OSError):  # its folder is gone, which ends it too
                        self.cancel()
                if isinstance(error, KeyboardInterrupt):
                    error.args = ("the run was cancelled" if cancel_if_interrupted else "the run goes on",)
                    error._render_traceback_ = partial(for_jupyter, error)  # type: ignore[attr-defined]
                raise
        self._shown_by_cell = live.current_cell() if show else None
        super().wait()

    @property
    def summary(self) -> "Summary":
        """Loss, time and memory, for a run that used `hk.Meter` or `hk.train`."""
        from hpcai_kit.measure.summarize import summarize

        return summarize(self.record)

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.state}, {run_status.shape(self.record.info)}>"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        # As a cell's last value, add only what that cell has not shown already.
        cell = live.current_cell()
        again = cell == self._shown_by_cell
        if cell is None:
            print(repr(self))
        elif self.record.outcome is not None:
            display(live.still_picture(run_status.StatusReader(self).read(), headline=not again), raw=True)
        elif not again:
            from hpcai_kit.launcher.live.widget import show_in_background

            self._shown_by_cell = cell
            show_in_background(self)


class Runs(list[Run]):
    """A list of runs that shows as a table."""

    def _repr_html_(self) -> str:
        return run_html.table_html(run_status.runs_table(list(self))) if self else "No runs yet."


def launch(
    function: Callable[..., Any], /, *args: Any, quiet: bool = False, **options: Unpack[Options]
) -> Run:
    """Call `function(*args)` on each of `ranks` fresh processes, and wait. Raises `RunFailed` if one fails.

    ranks: how many in all. By default, one for each device.
    nodes: how many machines share them. Giving this sends the run to the configured site.
    site: "local", "slurm", "pbs" or a site file.
    backend: "nccl", "gloo" or "mpi"; None leaves `init_process_group` to the function. With "fake", only
        rank 0 runs and collectives move nothing: one device shows a rank's memory and compute time.
    device: "cpu" or "cuda". By default, GPUs if every rank can have its own.
    threads: for each rank. By default, an equal share of the cores.
    time: the limit, as "10m" or "1:30:00".
    stall_timeout: end the run after this many seconds with no finished collective, step or output.
    requeue: how often a job may queue again when it loses its nodes or runs out of time. The function then
        starts from its top, so it should look for a checkpoint.
    name: for the list of runs.
    quiet: show neither progress nor output.
    """
    run = Run(start(function, args, options, submitted=False))
    run._wait(show=not quiet, cancel_if_interrupted=True)
    return run


def submit(
    function: Callable[..., Any], /, *args: Any, quiet: bool = False, **options: Unpack[Options]
) -> Run:
    """Like `launch`, but go to the configured site and return at once. `.wait().results` has the answers."""
    run = Run(start(function, args, options, submitted=True))
    if not quiet and live.notebook_shell():
        run._ipython_display_()
    elif not quiet:
        live.tell(*run.record.info.notes, run_status.most_it_can_cost(run.record.info))
    return run


def reserve(
    *,
    nodes: int | None = None,
    ranks: int | None = None,
    site: SiteName = None,
    device: str = "auto",
    time: str | int | None = None,
    idle: str | int = "15m",
) -> Reservation:
    """Queue once and hold the nodes, so that later launches start on them at once. This does not wait.

    `time` is the site's `reserve_time` unless given. The nodes are given back by `.release()`, at the
    end of a `with` block, after `idle` without a launch, and when the kernel ends.
    """
    held = start_reservation(
        place(ranks=ranks, nodes=nodes, site=site, device=device, submitted=True), time, idle
    )
    if held.job:
        live.tell(run_status.most_it_can_cost(held.info))
    return held


@contextmanager
def holding(
    *,
    ranks: int | None = None,
    nodes: int | None = None,
    site: SiteName = None,
    device: str = "auto",
    time: str | int | None = None,
) -> Iterator[None]:
    """For a series of launches: if each would have to queue, queue once for all of them."""
    where = place(ranks=ranks, nodes=nodes, site=site, device=device)
    if where.held or where.site.scheduler == "local":
        yield
        return
    time = f"{where.time_limit(time)}s"
    with reserve(ranks=where.ranks, nodes=where.nodes, site=where.site, device=where.device, time=time):
        yield


def runs(site: SiteName = None) -> Runs:
    """Your runs, newest first."""
    found = Runs()
    for file in sites.runs_root(sites.site(site)).glob("*/run.json"):
        with suppress(KitError, OSError):  # another user's, or half made
            if file.stat().st_uid == os.getuid():
                found.append(Run(RunRecord(file.parent)))
    found.sort(key=lambda run: run.record.info.created, reverse=True)
    return found


def open_run(run: str | os.PathLike[str], site: SiteName = None) -> Run:
    """A run by its id, by a part of it that no other has, or by its folder."""
    root = sites.runs_root(sites.site(site))
    try:
        for folder in (root / run, Path(run)):
            if (folder / "run.json").exists():
                return Run(RunRecord(folder.resolve()))
    except PermissionError:
        raise UsageError(f"The run {run} is private to another user.") from None
    matches = [found for found in runs(site) if str(run) in found.id]
    if len(matches) != 1:
        raise UsageError(f"{len(matches) or 'No'} runs in {root} match {str(run)!r}. hk.runs() lists them.")
    return matches[0]


def warm_up() -> None:
    """Have PyTorch loading in the background while the learner reads, unless ranks may not run here."""
    with suppress(KitError, OSError):  # the first launch will meet the same trouble, and report it
        if live.notebook_shell() and (sites.configured() == "local" or sites.site().local_launch):
            local.warm()
