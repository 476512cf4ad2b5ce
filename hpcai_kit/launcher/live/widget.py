"""The view of a submitted run: it updates from a thread while other cells run, and has a cancel button."""

import contextvars
import threading
import time
from collections import deque

import ipywidgets
from IPython.display import display

from hpcai_kit.base.errors import KitError
from hpcai_kit.launcher import Job
from hpcai_kit.launcher.live.display import REDRAW_EVERY, still_picture
from hpcai_kit.launcher.live.html import log_html, status_html
from hpcai_kit.launcher.live.status import StatusReader
from hpcai_kit.launcher.output import OutputTail


def show_in_background(job: Job) -> None:
    reader, output, lines = StatusReader(job), OutputTail(job.record), deque[str](maxlen=200)
    text, log = ipywidgets.HTML(status_html(reader.read())), ipywidgets.HTML()
    button = ipywidgets.Button(description="Cancel", icon="stop", tooltip="End this run")
    box = ipywidgets.VBox([text, log, button])
    handle = display(box, display_id=True)

    def cancel(_: object) -> None:
        button.disabled = True
        job.cancel()

    def follow() -> None:
        try:
            while job.record.outcome is None:
                lines.extend(output.read())
                text.value, log.value = status_html(reader.read()), log_html(list(lines))
                time.sleep(REDRAW_EVERY)
            lines.extend(output.read(ended=True))
            last = still_picture(reader.read())
            last["text/html"] += log_html(list(lines))
        except (OSError, KitError) as error:
            last = {"text/plain": f"The run can no longer be read: {error}"}
        handle.update(last, raw=True)
        for widget in (text, log, button, box):
            for part in (widget.layout, getattr(widget, "style", widget), widget):
                part.close()

    button.on_click(cancel)
    threading.Thread(target=contextvars.copy_context().run, args=(follow,), daemon=True).start()
