"""A run's status as HTML. All text goes through `_text`: what a user prints or names stays text."""

from html import escape

from hpcai_kit.base.table import NO_MATHS, html_rows
from hpcai_kit.launcher.live.status import Status, Table

_COLOURS = {"finished": "#007a5a", "failed": "#b34700", "running": "#0072b2"}
_QUIET = "color:var(--jp-ui-font-color2,#666)"
_CELL = "padding:1px 14px 1px 0;border:0"
_BOX = "margin:4px 0;padding:4px 8px;white-space:pre-wrap;line-height:1.35;font-size:12px;overflow:auto"


def _text(value: str) -> str:
    return escape(value).replace("$", "<span>$</span>")


def table_html(table: Table) -> str:
    return html_rows(table, None, "margin:2px 0;font-size:12px;line-height:1.6", _CELL, _text)


def log_html(lines: list[str]) -> str:
    # A reversed column keeps the newest line in view without any script.
    style = "max-height:14em;overflow:auto;display:flex;flex-direction:column-reverse"
    text = _text("\n".join(lines))
    return (
        f'<div {NO_MATHS} style="{style}"><pre style="{_BOX};flex:none">{text}</pre></div>' if lines else ""
    )


def status_html(status: Status, *, headline: bool = True, details: bool = True) -> str:
    colour = _COLOURS.get(status.state, "#666")
    badge = f"background:{colour};color:#fff;border-radius:9px;padding:1px 8px;font-size:12px"
    parts = []
    if headline:
        parts += [f'<span style="{badge}">{_text(status.state)}</span> <span>{_text(status.headline)}</span>']
        parts += [f'<div style="{_QUIET}">{_text(note)}</div>' for note in status.notes]
    if details:
        if status.done is not None and status.state == "running":
            parts.append(f'<div><progress value="{status.done:.3f}" style="width:24em"></progress></div>')
        if status.ranks:
            parts.append(table_html(status.ranks))
        if status.detail:
            edge = "#e69f00" if status.state == "running" else colour
            parts.append(f'<pre style="{_BOX};border-left:3px solid {edge}">{_text(status.detail)}</pre>')
    style = "font-size:13px;line-height:1.7;color:var(--jp-content-font-color1,inherit)"
    return f'<div {NO_MATHS} style="{style}">{"".join(parts)}</div>'
