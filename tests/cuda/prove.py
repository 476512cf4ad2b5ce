"""Run the GPU tests and record the ladders on this machine's GPUs, in less than ten minutes.

    python tests/cuda/prove.py [--out gpu-report] [--wheels FOLDER]

It runs from a checkout, and needs no network, no Jupyter and no installation of the kit. A stage that fails
or runs out of time is reported, and the next one starts. Exits with 1 unless every stage passed.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 570  # for all stages together
NEEDED = (
    "torch numpy pandas psutil cloudpickle matplotlib pynvml rich typer submitit netCDF4 iris_sample_data"
)
NEEDED_BY_TESTS = "pytest pytest_timeout xdist hypothesis scipy sklearn transformers"


def record(name, out):
    """One experiment: its table, its plot and its recording."""
    import hpcai_kit as hk
    from hpcai_kit.measure.describe import baseline

    kind, _, workload = name.partition("-")
    if kind == "scaling":
        found, plot = hk.scaling(workload, repeats=1, device="cuda", quiet=True), hk.plot_scaling
    else:
        found, plot = hk.ladder(workload, device="cuda", quiet=True), hk.plot_savings
    print(found)
    plot(found).savefig(Path(out, f"{name}.png"), dpi=80)
    if found[0].source == "emulated":
        print("Not recorded: the GPU is emulated.")
    else:
        found.save(Path(out, f"{name}.json"))
    if kind == "ladder" and (real := [s for s in found if s.step_s and not s.stand_in]):
        best = min(real, key=lambda summary: summary.step_s)
        mfu = "unknown" if best.mfu is None else f"{best.mfu:.0%}"
        speed_up = found[0].step_s / best.step_s
        print(f"{best.label}: {speed_up:.1f}× the baseline ({baseline(found[0])}), MFU {mfu}")
    if missing := [summary.label for summary in found if not summary.loss]:
        sys.exit(f"These did not train: {', '.join(missing)}")
    if kind == "ladder" and any(abs(s.loss[-1] / found[0].loss[-1] - 1) > 0.05 for s in found):
        sys.exit("The last losses differ by more than 5%.")


def stages(out, gpus):
    """Each stage's name, time limit in seconds, command, and further variables."""
    python = [sys.executable, "-u"]

    def recording(name, seconds):
        return name, seconds, [*python, __file__, "--out", out, "--record", name], {}

    marked = [
        file
        for file in (ROOT / "tests").rglob("test_*.py")
        if re.search(r"mark\.(real_)?gpu", file.read_text())
    ]
    files = sorted(file for file in marked if file.parent != ROOT / "tests/cuda")  # those test the emulator
    tests = [
        *python,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-v",
        "--tb=short",
        "--timeout=120",
        "-p",
        "no:cacheprovider",
    ]
    tests += [
        "--continue-on-collection-errors",
        f"-n{max(2, min(6, os.cpu_count() // 2))}",
        "--dist=loadfile",
    ]

    yield "doctor", 60, [*python, "-c", "from hpcai_kit.cli import main; main()", "doctor"], {}
    yield recording("ladder-climate", 220)
    # With fewer than four GPUs the ranks share them, so that every test has the ranks that it needs.
    yield "tests", 270, [*tests, *files], {"HPCAI_RANKS_PER_GPU": str(-(-4 // gpus))}
    yield recording("ladder-gpt", 220)
    if gpus > 1:
        yield recording("scaling-climate", 120)


def run(command, variables, seconds, log):
    """How the command ended. Its output is appended to `log`."""
    process = subprocess.Popen(
        command, cwd=ROOT, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
    )
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "RAN OUT OF TIME"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def prove(out, scratch):
    deadline = time.monotonic() + SECONDS
    if missing := [name for name in NEEDED.split() if not find_spec(name)]:
        sys.exit(
            f"These packages are missing: {', '.join(missing)}. Put their wheels in a folder for --wheels."
        )
    import torch

    if not (gpus := torch.cuda.device_count()):
        sys.exit(f"torch {torch.__version__} sees no GPU.")
    out.mkdir(parents=True, exist_ok=True)
    variables = {"HPCAI_SITE": "local", "HPCAI_RUNS": f"{scratch}/runs", "HPCAI_CACHE": f"{scratch}/cache"}
    lines = [f"Python {sys.version.split()[0]}, torch {torch.__version__}, GPUs: {gpus}"]
    if missing := [name for name in NEEDED_BY_TESTS.split() if not find_spec(name)]:
        lines.append(f"Some tests will fail without: {', '.join(missing)}")
    print(*lines, sep="\n", flush=True)

    failed = False
    for name, seconds, command, more in stages(out, gpus):
        began = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            ending = run(command, variables | more, max(0, min(seconds, deadline - began)), log)
            log.seek(0)
            output = log.read()
        failed |= ending != "passed"
        if name == "tests":  # the report keeps only what failed, and the count
            (out / "tests.log").write_text(output)
            output = "\n".join(
                re.findall(r"^(?:.*\b(?:FAILED|ERROR) .*|=+ .* in [\d.]+s.*)$", output, re.MULTILINE)
            )
        lines.append(
            f"\n== {name}: {ending}, in {time.monotonic() - began:.0f} s\n{output.strip()[-20_000:]}"
        )
        print(lines[-1], flush=True)
        (out / "report.txt").write_text("\n".join(lines) + "\n")
    print(f"\nWrote {out}. To ship its recordings, copy the .json files into a folder in recordings/.")
    return failed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the folder for the results")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, for packages that this Python lacks")
    parser.add_argument("--record", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        return record(options.record, options.out)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        packages = f"{scratch}/packages"
        for wheel in options.wheels.glob("*.whl") if options.wheels else ():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        sys.path.append(packages)
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(ROOT), packages, os.environ.get("PYTHONPATH")])
        )
        return prove(options.out.resolve(), scratch)


if __name__ == "__main__":
    sys.exit(main())
