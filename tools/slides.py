"""Build slides/ with Marp into build/slides/: one HTML file that needs no network, and one PDF, a deck."""

import base64
import json
import mimetypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from html import escape
from pathlib import Path

from hpcai_kit.base.errors import KitError, UsageError
from tools import notebook_files
from tools.command import for_each_lesson

MARP_VERSION = "4.5.1"
_IMAGE = re.compile(r"!\[([^\]]*)\]\(([^)\s]+)\)")
_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
# Left on, Marp would turn emoji into images fetched from the internet.
_CONFIG = {"html": True, "options": {"emoji": {"shortcode": False, "unicode": False}}}


def _stored_figure(lesson: Path, tag: str) -> str:
    """The last picture shown by the cell with this tag, as a data URL."""
    for cell in notebook_files.read(lesson).cells:
        if tag in cell.metadata.get("tags", []):
            for output in reversed(cell.get("outputs", [])):
                if png := output.get("data", {}).get("image/png"):
                    return "data:image/png;base64," + "".join(png.split())
    raise UsageError(f"No cell of notebooks/{lesson.name} has both the tag {tag!r} and a stored picture.")


def _data_url(deck: Path, target: str) -> str:
    if target.startswith("cell:"):
        return _stored_figure(
            deck.parents[1] / "notebooks" / f"{deck.stem}.ipynb", target.removeprefix("cell:")
        )
    file = deck.parent / target
    if not file.is_file():
        raise UsageError(f"The picture {target} is not a file. Slides must work without a network.")
    return f"data:{mimetypes.guess_type(file)[0]};base64,{base64.b64encode(file.read_bytes()).decode()}"


def with_pictures(deck: Path) -> str:
    """The deck's Markdown with every picture inside it. `cell:TAG` names one from the lesson's outputs."""

    def embed(image: re.Match[str]) -> str:  # as HTML, because Markdown refuses an SVG's data URL
        return f'<p><img alt="{escape(image[1])}" src="{_data_url(deck, image[2])}"></p>'

    return _IMAGE.sub(embed, deck.read_text(encoding="utf-8"))


def _run(command: list[str], **variables: str) -> None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env={**os.environ, **variables}
    )
    if done.returncode:
        raise KitError(f"{Path(command[0]).name} failed:\n{done.stdout}{done.stderr}")


def _marp() -> Path:
    """Marp's command, installed into this Python environment on first use."""
    home = Path(sys.prefix) / "share" / f"marp-{MARP_VERSION}"
    marp = home / "node_modules" / ".bin" / "marp"
    if not (shutil.which("npm") and shutil.which("node")):
        raise KitError("Building slides needs Node.js 18 or later, with npm, and they are not on PATH.")
    if not marp.exists():
        print(f"installing Marp {MARP_VERSION} into {home}", flush=True)
        with tempfile.TemporaryDirectory() as cache:
            flags = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts", "--cache", cache]
            _run(["npm", "install", "--prefix", str(home), *flags, f"@marp-team/marp-cli@{MARP_VERSION}"])
    return marp


def find_browser() -> str | None:
    return os.environ.get("CHROME_PATH") or next(filter(None, map(shutil.which, _BROWSERS)), None)


def _print_pdf(marp: list[str], html: Path) -> None:
    command = [
        *marp,
        "--pdf",
        "--pdf-notes",
        "--browser-timeout",
        "120",
        "--output",
        str(html.with_suffix(".pdf")),
    ]
    if browser := find_browser():  # elsewhere than on PATH, as on macOS, Marp looks for one itself
        command += ["--browser-path", browser]
    as_root = {"CHROME_NO_SANDBOX": "1"} if os.geteuid() == 0 else {}  # Chromium's sandbox refuses root
    try:
        _run(command, **as_root)
    except KitError as error:
        raise KitError(f"Wrote {html.name}, but no PDF, which needs Chromium or Chrome. {error}") from None


def build(deck: Path, out: Path | None = None, *, pdf: bool = True) -> Path:
    """Write the deck's HTML and PDF into the folder `out`, and return the HTML's path."""
    html = (out or deck.parents[1] / "build" / "slides") / f"{deck.stem}.html"
    html.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        source, config = Path(scratch, deck.name), Path(scratch, "marp.json")
        source.write_text(with_pictures(deck), encoding="utf-8")
        config.write_text(json.dumps(_CONFIG))
        marp = [
            str(_marp()),
            str(source),
            "--config",
            str(config),
            "--theme",
            str(deck.with_name("theme.css")),
        ]
        _run([*marp, "--output", str(html)])
        if pdf:
            _print_pdf(marp, html)
    return html


if __name__ == "__main__":
    for_each_lesson(build, "slides", ".md", __doc__)
