import shutil
from pathlib import Path

import pytest

from hpcai_kit.base.errors import KitError, UsageError
from hpcai_kit.course.workspace import select
from tools import slides

ROOT = Path(__file__).parents[2]

# What is wrong with each slide, as the browser has laid it out.
FAULTS = """() => [...document.querySelectorAll("svg[data-marpit-svg] section")].flatMap((slide, index) => {
    const edge = slide.getBoundingClientRect(), faults = [];
    for (const part of slide.querySelectorAll(":scope > :not(footer), .columns > div > *, table")) {
        const box = part.getBoundingClientRect();
        if (box.bottom > edge.top + 0.95 * edge.height || box.right > edge.right) faults.push("runs over");
    }
    for (const code of slide.querySelectorAll("pre, marp-pre")) {
        if (code.scrollWidth > code.clientWidth + 1) faults.push("a line of code is too long");
    }
    for (const image of slide.querySelectorAll("img")) {
        if (!image.naturalWidth || image.clientHeight < 120) faults.push("a picture is missing or squeezed");
    }
    if (slide.textContent.includes("base64,")) faults.push("a picture is shown as text");
    return faults.map(fault => `slide ${index + 1}: ${fault}`);
})"""


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("https://example.org/a.png", "without a network"),
        ("gone.svg", "not a file"),
        ("cell:gone", "the tag 'gone'"),
    ],
)
def test_a_picture_that_cannot_be_embedded_is_refused(tmp_path, target, words):
    for folder in ("slides", "notebooks"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "notebooks/00_setup.ipynb", tmp_path / "notebooks")
    (tmp_path / "slides/00_setup.md").write_text(f"![A picture]({target})")
    with pytest.raises(UsageError, match=words):
        slides.with_pictures(tmp_path / "slides/00_setup.md")


def test_without_node_the_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(KitError, match="needs Node.js"):
        slides.build(ROOT / "slides/00_setup.md", tmp_path)


@pytest.fixture
def show(missing):
    """Opens a built deck in a browser with no network: the page, and every address that it asked for."""
    from playwright.sync_api import sync_playwright

    if not (shutil.which("npm") and slides.find_browser()):
        missing("needs npm and Chromium")

    def show(html):
        page = playwright.chromium.launch(executable_path=slides.find_browser()).new_page(offline=True)
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(html.as_uri())
        page.emulate_media(media="print")  # lays out all of the slides, not only the current one
        return page, fetched

    with sync_playwright() as playwright:
        yield show


@pytest.mark.slow
@pytest.mark.parametrize("deck", select(ROOT / "slides", ".md"), ids=lambda deck: deck.stem)
def test_deck_builds_fits_its_slides_and_needs_no_network(deck, tmp_path, show):
    pdf = deck.stem.startswith("00")  # every deck is printed in the same way, and printing is slow
    html = slides.build(deck, tmp_path, pdf=pdf)
    page, fetched = show(html)
    count = deck.read_text().count("\n---\n")
    assert page.locator("svg[data-marpit-svg]").count() == page.locator(".bespoke-marp-note").count() == count
    assert page.evaluate(FAULTS) == []
    assert fetched == [html.as_uri()]
    assert not pdf or html.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_a_slide_that_runs_over_is_noticed(tmp_path, show):
    shutil.copy(ROOT / "slides/theme.css", tmp_path)
    (tmp_path / "long.md").write_text(
        "## Fits\n\n---\n\n## Does not\n\n" + "- a point\n" * 14 + f"\n---\n\n```\n{'x' * 90}\n```\n"
    )
    page, _ = show(slides.build(tmp_path / "long.md", tmp_path, pdf=False))
    assert page.evaluate(FAULTS) == ["slide 2: runs over", "slide 3: a line of code is too long"]
