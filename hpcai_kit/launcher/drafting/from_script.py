"""A site from a batch script that already works there: its directives, and the lines that set things up."""

import re
import shlex
from typing import Any

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.units import parse_memory
from hpcai_kit.launcher.drafting.slurm_forms import gpu_keys, read_gpus
from hpcai_kit.launcher.environment import is_secret

_SHORT = {
    **{"A": "account", "p": "partition", "q": "qos", "N": "nodes", "n": "ntasks", "c": "cpus-per-task"},
    **{"t": "time", "G": "gpus", "C": "constraint", "J": "job-name", "o": "output", "e": "error"},
    **{"a": "array", "D": "chdir", "d": "dependency", "w": "nodelist", "x": "exclude", "M": "clusters"},
    **{"L": "licenses", "i": "input", "m": "distribution", "b": "begin", "H": "hold", "s": "oversubscribe"},
}
_OF_THAT_JOB_ALONE = (
    "job-name output error input array chdir dependency begin hold mail-type mail-user signal requeue "
    "no-requeue open-mode nodelist time-min distribution gpu-bind wait"
)
_SETS_UP = re.compile(r"(module|ml|source|\.|conda|mamba|micromamba|spack|eval|export|unset|ulimit)\s|\w+=")
_STARTS_THE_WORK = re.compile(r"(^|[\s/])(srun|torchrun|mpirun|mpiexec|python[\d.]*)\s")
_THE_KITS_BUSINESS = re.compile(r"MASTER_|WORLD_SIZE|RANK|CUDA_VISIBLE|OMP_NUM_THREADS|SLURM_")


def _options(words: list[str], number: int) -> dict[str, str | bool]:
    found: dict[str, str | bool] = {}
    while words:
        word = words.pop(0)
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:].removeprefix("=")
        else:
            raise UsageError(f"Cannot read line {number} of the script: {word!r} is not an option of sbatch.")
        if not value and words and not words[0].startswith("-"):
            value = words.pop(0)
        found["ntasks-per-node" if name == "tasks-per-node" else name] = value or True
    return found


def _directives(lines: list[str]) -> tuple[dict[str, str | bool], list[str]]:
    """The options that sbatch would read, and the lines from the first command on."""
    options: dict[str, str | bool] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            return options, lines[number - 1 :]
        if re.match(r"#SBATCH\s", line):
            try:
                words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                raise UsageError(f"Cannot read line {number} of the script: {error}.") from None
            options |= _options(words, number)
    return options, []


def _set_up(body: list[str]) -> tuple[list[str], list[str]]:
    """The lines to keep, and those left out. Only what comes before the work, outside any `if` or loop."""
    kept, left_out, depth = [], [], 0
    for line in map(str.strip, re.sub(r"\\\n\s*", " ", "\n".join(body)).splitlines()):
        if not line or line.startswith("#"):
            continue
        plain = bool(_SETS_UP.match(line))
        if _STARTS_THE_WORK.search(line) and not (plain and not re.match(r"\w+=\S*\s", line)):
            break
        depth += bool(re.match(r"(if|for|while|until|case)\s|.*\{$", line))
        if any(is_secret(name, line) for name in re.findall(r"(\w+)=", line)):
            left_out.append(f"{line.partition('=')[0]}=... (it may be a secret)")
        elif plain and not depth and not _THE_KITS_BUSINESS.search(line):
            kept.append(line)
        else:
            left_out.append(line)
        depth -= bool(depth and re.search(r"(^|;\s*)(fi|done|esac|\})$", line))
    return kept, left_out


def _take_count(options: dict[str, str | bool], name: str) -> int | None:
    if name not in options:
        return None
    text = str(options.pop(name))
    # "2-4" is a range of nodes, and "a100:2" a number of GPUs.
    if not (match := re.fullmatch(r"(?:[\w.-]+:)?([1-9][0-9]{0,8})(?:-\d+)?", text)):
        raise UsageError(f"Cannot read the script: --{name} should be a number, and is {text!r}.")
    return int(match[1])


def _shape(options: dict[str, str | bool]) -> dict[str, Any]:
    """Nodes, ranks, GPUs, cores and memory, however the script divides them up."""
    nodes, in_all = _take_count(options, "nodes") or 1, _take_count(options, "ntasks")
    tasks = _take_count(options, "ntasks-per-node") or max(1, (in_all or 1) // nodes)
    values: dict[str, Any] = {"nodes": min(2, nodes), "ranks_per_node": tasks}
    if gpus := read_gpus(str(options.pop("gres", ""))):
        values |= {"ranks_per_node": gpus[0][1], **gpu_keys("gres", gpus[0][0])}
    for name, times, among in (("gpus-per-node", 1, 1), ("gpus-per-task", tasks, 1), ("gpus", 1, nodes)):
        kind = str(options.get(name)).rpartition(":")[0]
        if count := _take_count(options, name):
            values |= {"ranks_per_node": max(1, count * times // among), **gpu_keys("gpus-per-node", kind)}
    ranks = values["ranks_per_node"]
    cores = tasks * (_take_count(options, "cpus-per-task") or 1)
    values["cores_per_rank"] = _take_count(options, "cpus-per-gpu") or max(1, cores // ranks)
    for name, share in (("mem", 1 / ranks), ("mem-per-cpu", values["cores_per_rank"]), ("mem-per-gpu", 1)):
        if name in options and (memory := parse_memory(str(options.pop(name)))):
            values["memory_per_rank"] = f"{int(memory * share)}M"
    return values


def read(lines: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The site's values, and remarks for whoever reads the draft."""
    options, body = _directives(lines)
    if not options:
        raise UsageError("Slurm would read no directive here: `#SBATCH` lines go above the first command.")
    values: dict[str, Any] = {
        key: options.pop(key) for key in ("account", "partition", "qos", "reservation") if key in options
    }
    values |= _shape(options) | ({"time": options.pop("time")} if "time" in options else {})
    setup, left_out = _set_up(body)
    left_out += [f"--{name}" for name in _OF_THAT_JOB_ALONE.split() if options.pop(name, None)]
    if interface := re.search(r"(?:NCCL|GLOO)_SOCKET_IFNAME=[\"']?(\w[\w.-]*)", "\n".join(setup)):
        values["interface"] = interface[1]
    values |= {"setup": setup, "options": options}
    return {key: value for key, value in values.items() if value}, [f"Left out: {line}" for line in left_out]
