"""Showing a run while a cell or a command waits for it: a widget in Jupyter, rich in a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hpcai_kit.launcher import Job
from hpcai_kit.launcher.live.html import status_html
from hpcai_kit.launcher.live.status import Status, StatusReader, Table
from hpcai_kit.launcher.output import MAX_LINES, OutputTail

if TYPE_CHECKING:
    from rich.console import RenderableType

_SHOW_AFTER = 0.4  # seconds; most launches are over by then, and a view would only flicker
REDRAW_EVERY = 0.5


def notebook_shell() -> Any:
    """The IPython shell, if this is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def current_cell() -> str | None:
    """Names this one execution of the running cell."""
    shell = notebook_shell()
    return str(shell.get_parent().get("header", {}).get("msg_id")) if shell else None


def tell(*lines: str) -> None:
    """A word from the kit. Standard error keeps it out of a command's output, but is red in Jupyter."""
    if text := "\n".join(line for line in lines if line):
        print(text, file=sys.stdout if notebook_shell() else sys.stderr, flush=True)


def still_picture(status: Status, **parts: bool) -> dict[str, str]:
    return {
        "text/html": status_html(status, **parts),
        "text/plain": f"{status.state} · {status.headline}",
    }


class _NotebookView:
    def __init__(self) -> None:
        self._widget: Any = None
        self._handle: Any = None

    def update(self, status: Status) -> None:
        if self._widget is None:
            import ipywidgets
            from IPython.display import display

            self._widget = ipywidgets.HTML(status_html(status))
            self._handle = display(self._widget, display_id=True)
        self._widget.value = status_html(status)

    def close(self, status: Status) -> None:
        """Leave one static line behind, which a saved notebook can show without a kernel."""
        from IPython.display import display

        # A failure's report comes with its exception. Where an interrupted run stood would be lost.
        picture = still_picture(status, details=status.state == "cancelled")
        if self._handle:
            self._handle.update(picture, raw=True)
            for widget in (self._widget.layout, self._widget.style, self._widget):
                widget.close()
        else:
            display(picture, raw=True)


def rich_table(table: Table) -> "RenderableType":
    import rich.table
    from rich.text import Text

    drawn = rich.table.Table(box=None, header_style="dim", pad_edge=False)
    for name in table[0]:
        drawn.add_column(name, overflow="fold")
    for row in table[1:]:
        drawn.add_row(*map(Text, row))  # Text, so that [brackets] in a name are not read as markup
    return drawn


def rich_status(status: Status) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    parts: list[RenderableType] = [Text.assemble((status.state, "bold"), " · ", status.headline)]
    parts += [Text(note, "dim") for note in status.notes]
    if status.done is not None and status.state == "running":
        parts.append(Group(ProgressBar(1.0, status.done, width=40), Text()))
    parts += [rich_table(status.ranks)] if status.ranks else []
    return Group(*parts, *([Text(status.detail, "yellow")] if status.detail else []))


class _TerminalView:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._live = Live(
            console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
        )

    def make_room(self) -> None:
        self._live.stop()  # it comes back, below the new lines, at the next update

    def update(self, status: Status) -> None:
        self._live.start()
        self._live.update(rich_status(status), refresh=True)

    def close(self, status: Status) -> None:
        self._live.stop()
        tell(f"{status.state} · {status.headline}", *status.notes)


class _LogView:
    """For a file or a pipe, where nothing can be redrawn: a line when there is news."""

    def __init__(self) -> None:
        self._told: object = None
        self._notes: list[str] = []

    def _tell(self, status: Status, *lines: str) -> None:
        notes = [note for note in status.notes if note not in self._notes]
        self._notes += notes
        tell(*lines, *notes)

    def update(self, status: Status) -> None:
        quarter = int(4 * (status.done or 0))
        if (news := (status.state, status.detail, quarter)) != self._told:
            self._told = news
            done = f" · {status.done:.0%}" if status.done else ""
            self._tell(status, f"{status.state} · {status.headline}{done}", status.detail)

    def close(self, status: Status) -> None:
        self._tell(status, f"{status.state} · {status.headline}" if self._told else "")


@contextmanager
def watching(job: Job) -> Iterator[Callable[[], None]]:
    """Gives a function to call again and again while waiting. It passes on output, and redraws the view."""
    view = _NotebookView() if notebook_shell() else _TerminalView() if sys.stderr.isatty() else _LogView()
    whole = job.record.info.script and not notebook_shell()  # a terminal or a log can take all of it
    reader, output = StatusReader(job), OutputTail(job.record, sys.maxsize if whole else MAX_LINES)
    next_redraw = time.monotonic() + _SHOW_AFTER

    def pass_on(lines: list[str]) -> None:
        if lines:
            if isinstance(view, _TerminalView):
                view.make_room()
            print("\n".join(lines), flush=True)

    def refresh() -> None:
        nonlocal next_redraw
        pass_on(output.read())
        if time.monotonic() > next_redraw:
            status = reader.read()
            if job.record.outcome is None:
                view.update(status)
            next_redraw = time.monotonic() + REDRAW_EVERY

    try:
        yield refresh
    finally:
        pass_on(output.read(ended=True))
        view.close(reader.read())
