"""A page of tables and lists, as text for a terminal and as HTML that needs no other file."""

import base64
import io
import textwrap
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING

from hpcai_kit.base.table import html_rows, printable, text_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE = """body{font:16px/1.5 system-ui,sans-serif;color:#1a1a1a;background:#fff;max-width:62rem;
margin:2rem auto;padding:0 1rem}h1{font-size:1.6rem;margin:0}h4{font-size:1.15rem;margin:1.8rem 0 .4rem}
table{border-collapse:collapse}th,td{padding:.25rem 1.4rem .25rem 0;border-bottom:1px solid #ddd}
img{max-width:100%}section{overflow-x:auto}"""


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[list[str]] = field(default_factory=list)  # the first is the header
    points: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = ["  " + line for line in text_lines(self.rows)]
        points = [textwrap.TextWrapper(100, "  - ", "    ").fill(printable(p)) for p in self.points]
        return "\n".join([self.title, *filter(str.strip, lines), *points])

    def html(self) -> str:
        table = html_rows(self.rows) if self.rows else ""
        points = (
            f"<ul>{''.join(f'<li>{escape(point)}</li>' for point in self.points)}</ul>" if self.points else ""
        )
        return f"<section><h4>{escape(self.title)}</h4>{table}{points}</section>"


def as_text(headline: str, sections: list[Section]) -> str:
    return "\n\n".join([printable(headline), *(section.text() for section in sections)])


def as_cell(headline: str, sections: list[Section]) -> str:
    body = "".join(section.html() for section in sections)
    return f'<div class="mathjax_ignore tex2jax_ignore"><p><b>{escape(headline)}</b></p>{body}</div>'


def as_page(title: str, headline: str, figure: "Figure", sections: list[Section]) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=140)
    picture = base64.b64encode(png.getvalue()).decode()
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body><h1>{escape(title)}</h1>"
        f'<p><img alt="{escape(headline)}" src="data:image/png;base64,{picture}"></p>'
        f"{''.join(section.html() for section in sections)}</body></html>\n"
    )
