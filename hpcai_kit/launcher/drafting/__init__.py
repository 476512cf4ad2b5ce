"""Drafting a site file from what a cluster already says about itself."""

import json
import re
from pathlib import Path
from typing import Any

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.text_files import read_text
from hpcai_kit.launcher import site_file
from hpcai_kit.launcher.batch.queue import ask
from hpcai_kit.launcher.drafting import from_script, from_sinfo

_COMMENTS = {
    "nodes": "how many a lesson uses",
    "time": "for a call that names none",
    "max_time": "the most that one person may ask for",
}
_WORTH_A_THOUGHT = {
    "account": '"..."',
    "reservation": '"..."',
    "runs": '"/scratch/$USER/hpcai-runs"  # a folder that every node can see',
    "interface": '"ib0"  # the fast network; `hpcai doctor` shows the one in use',
    "max_nodes": "2  # the most that one person may ask for",
}


def _toml(value: Any) -> str:
    if isinstance(value, list):
        return "[\n" + "".join(f"    {_toml(item)},\n" for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)  # JSON's strings, numbers and booleans are TOML's too


def _written(values: dict[str, Any], remarks: list[str]) -> str:
    values = {"format": site_file.FORMAT, "scheduler": "slurm", **values}
    site_file.check(values)
    options = values.pop("options", {})
    text = ["# A draft. Read it through, then try it: hpcai doctor --site THIS_FILE"]
    text += ["# " + re.sub(r"[\x00-\x1f\x7f]", " ", remark) for remark in remarks]
    for key, value in values.items():
        text.append(f"{key} = {_toml(value)}" + (f"  # {_COMMENTS[key]}" if key in _COMMENTS else ""))
    text += [f"# {key} = {example}" for key, example in _WORTH_A_THOUGHT.items() if key not in values]
    if options:
        text += ["", "[options]", *(f"{name} = {_toml(value)}" for name, value in options.items())]
    return "\n".join(text) + "\n"


def _read(lines: list[str], partition: str | None) -> tuple[dict[str, Any], list[str]]:
    if any(re.match(r"\s*#\s*SBATCH\b", line, re.IGNORECASE) for line in lines):
        values, remarks = from_script.read(lines)
        return values | ({"partition": partition} if partition else {}), remarks
    if any(line.count("|") >= 5 for line in lines):
        return from_sinfo.read(lines, partition)
    raise UsageError(f"it has no #SBATCH line, nor is it from `sinfo -o '{from_sinfo.FORMAT}'`.")


def draft(source: Path | None = None, partition: str | None = None) -> str:
    """The text of a site file, from a batch script, from saved `sinfo` output, or by asking `sinfo`."""
    if source is None:
        lines = ask("sinfo", "--noheader", f"--format={from_sinfo.FORMAT}")
        if lines is None:
            raise UsageError("`sinfo` does not answer here. Run this on the cluster, or pass --from SCRIPT.")
        return _written(*from_sinfo.read(lines, partition))
    text = re.sub(r"\x1b\[[0-9;]*m", "", read_text(source))  # colours, from a terminal
    try:
        return _written(*_read(text.splitlines(), partition))
    except UsageError as error:
        raise UsageError(f"Cannot draft a site from {source}: {error}") from None
