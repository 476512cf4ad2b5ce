"""The manual's links lead somewhere, and its examples run."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import typer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import hpcai_kit as hk
from hpcai_kit import planner
from hpcai_kit.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def what_the_reader_has():
    """The names that an example takes for granted."""
    data = TensorDataset(torch.randn(32, 8), torch.randn(32, 1))
    model = nn.Linear(8, 1)
    return {
        "__name__": "__main__",
        "hk": hk,
        "torch": torch,
        "F": F,
        "dist": dist,
        "DistributedDataParallel": DistributedDataParallel,
        "device": torch.device("cpu"),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "loader": DataLoader(data, 8),
        "workload": hk.Workload(
            lambda: nn.Linear(8, 1), data, lambda m, batch: F.mse_loss(m(batch[0]), batch[1])
        ),
    }


QUICK = ["README.md", "gpus.md", "launching.md", "clusters.md", "measuring.md"]
# The planner's tests run its page, and check what that prints. A guide's fragments are no programs.
ELSEWHERE = ["planner.md", "writing-lessons.md"]
SHORTER = {
    "steps=50_000": "steps=5",
    "hk.Contest()": "hk.Contest(target=0.7)",
    '"reports/old.json"': '"reports"',
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK else pytest.mark.slow)
        for page in PAGES
        if blocks(page, "python") and page.name not in ELSEWHERE
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_the_reader_has()
    for example in blocks(page, "python"):
        for written, shorter in SHORTER.items():
            example = example.replace(written, shorter)
        exec(example, names)


def test_every_command_line_is_one_that_the_kit_takes():
    scripts = "".join(script for page in PAGES for script in blocks(page, "sh"))
    lines = re.findall(r"^hpcai (.*)", scripts.replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while words and words[0] in getattr(command, "commands", {}):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)  # refuses a flag that is unknown or missing, or a wrong value


def commands(command, name):
    below = getattr(command, "commands", {})
    yield from [name] if not below else (n for key, c in below.items() for n in commands(c, f"{name} {key}"))


def test_the_api_page_lists_what_is_public():
    sections = (ROOT / "docs/api.md").read_text().split("\n## ")[1:4]
    listed = [
        {
            name
            for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
            for name in cell.split("`")[1::2]
        }
        for section in sections
    ]
    assert listed[0] == set(hk.__all__)
    assert listed[1] == set(planner.__all__)
    assert listed[2] == {"hpcai bench", *commands(typer.main.get_command(app), "hpcai")}


def test_the_readme_lists_every_page():
    assert set(re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text())) == {page.name for page in PAGES[1:]}
