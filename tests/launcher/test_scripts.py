"""Scripts that know nothing of the kit run as under torchrun, and are measured."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hpcai_kit as hk

SCRIPTS = Path(__file__).parents[1] / "scripts"
PLAIN, WEIGHTS = SCRIPTS / "plain.py", 4 * (17 * 256 + 257 * 256 + 257 * 2)
HPCAI = [sys.executable, "-c", "from hpcai_kit.cli import main; main()"]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launch(*command, **options):
    return hk.launch(*command, **{"ranks": 2, "device": "cpu", "quiet": True, "time": "5m", **options})


def launch_text(text, *arguments, **options):
    Path("train.py").write_text(text)
    return launch("train.py", *arguments, **options)


def printed(output):
    return json.loads([line for line in output.splitlines() if line.startswith("[") and line[-1] == "]"][-1])


@pytest.mark.parametrize(
    "flags, samples",
    [
        ("", 16),
        ("--fsdp", 16),
        ("--zero", 16),
        ("--accumulation 3", 48),
        ("--two-optimizers", 16),
        ("--spare-optimizer", 16),
        ("--by-hand", 16),
        ("--fp16 --steps 12", 16),
        ("--evaluate", 16),
        pytest.param("--compile wrapper", 16, marks=pytest.mark.slow),
        pytest.param("--compile in-place", 16, marks=pytest.mark.slow),
        pytest.param("--compile function", None, marks=pytest.mark.slow),
    ],
)
def test_the_steps_are_found_and_the_result_is_unchanged(flags, samples):
    run, unmeasured = (launch(PLAIN, *flags.split(), measure=measure) for measure in (True, False))
    summary, losses = run.summary, printed(run.logs())
    assert losses == pytest.approx(printed(unmeasured.logs()), rel=1e-6)
    assert summary.loss == pytest.approx(losses, rel=1e-5)
    assert (summary.global_batch, summary.ranks) == (samples, 2)
    assert summary.label == f"plain.py {flags}".strip() and "Inferred" in summary.notes[0]
    assert {"forward", "backward", "communication"} <= summary.phase_s.keys()
    assert ("optimizer" in summary.phase_s) == (flags != "--by-hand")
    assert summary.largest["activations"] >= 2 * 8 * 256 * 2
    if flags in ("", "--fsdp", "--compile wrapper"):
        held = WEIGHTS // (2 if flags == "--fsdp" else 1)
        assert [summary.largest[kind] for kind in ("parameters", "optimizer")] == [held, 2 * held]
        assert summary.parameters == WEIGHTS // 4
        op, sent = (
            ("reduce_scatter", WEIGHTS) if flags == "--fsdp" else ("all_reduce", WEIGHTS + 4)
        )  # the loss
        assert summary.collectives[op]["bytes"] == sent
    assert summary.memory_method == ("saved tensors" if "compile" in flags else "live tensors")
    assert (unmeasured.summary.step_s, unmeasured.summary.loss) == (None, [])


def test_waiting_for_another_rank_between_steps_is_not_waiting_for_data():
    late = "    __import__('time').sleep(0.2 * rank)\n    dist.all_reduce(total)"
    waiting = launch_text(PLAIN.read_text().replace("    dist.all_reduce(total)", late)).summary.timeline[0]
    assert waiting["phase_s"]["communication"] > waiting["phase_s"]["data"]


def test_tables_plots_and_the_diagnosis_take_scripts():
    runs = [launch(PLAIN), launch(PLAIN, "--fsdp", name="sharded")]
    assert "sharded" in str(hk.table(runs)) and "Inferred" in str(hk.table(runs))
    title = hk.plot_savings(runs).get_suptitle()
    assert "Memory per rank falls" in title
    for plot in (hk.plot_memory, hk.plot_timeline, hk.plot_traffic):
        assert any(axes.has_data() for axes in plot(runs[0]).axes)

    slow_loader = PLAIN.read_text().replace(
        "    total = torch.zeros", "    __import__('time').sleep(0.1)\n    total = torch.zeros"
    )
    assert hk.diagnose(launch_text(slow_loader, "--steps", 12))[0].cause == "data_starved"


@pytest.mark.slow
def test_the_losses_are_those_of_torchrun_whatever_the_kernel_has_set():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    expected = subprocess.check_output([*torchrun, "--nproc-per-node=2", PLAIN], text=True)
    torch.set_default_dtype(torch.float64)
    try:
        assert printed(launch(PLAIN, threads=1).logs()) == printed(expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_frameworks(framework):
    run = launch(SCRIPTS / "frameworks.py", framework)
    assert run.summary.loss == pytest.approx(printed(run.logs()), abs=1e-4)
    assert (len(run.summary.loss), run.summary.global_batch) == (6, 16)
    assert {"forward", "backward", "optimizer"} <= run.summary.phase_s.keys()
    assert run.summary.largest["optimizer"] == 2 * run.summary.largest["parameters"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("flags, nodes", [("--fp16 --steps 12", 2), ("--fsdp", 1)])
def test_on_gpus(flags, nodes):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run = launch(PLAIN, *flags.split(), device="cuda", nodes=nodes)
    assert run.summary.loss == pytest.approx(printed(run.logs()), rel=1e-5)
    assert (run.summary.memory_method, run.summary.device_name) == (
        "allocator peak",
        torch.cuda.get_device_name(),
    )
    early = launch_text("import torch; print(torch.cuda.is_initialized())", device="cuda")
    assert early.logs().strip() == "False"


def test_a_script_that_was_written_for_srun():
    run = launch(SCRIPTS / "for_srun.py", ranks=4, nodes=2)
    assert [run.logs(rank).split()[-4:] for rank in range(4)] == [
        list(map(str, (rank, rank % 2, rank // 2, 10))) for rank in range(4)
    ]


def test_a_script_and_a_module_start_as_in_python():
    Path("pack age").mkdir()
    Path("pack age/helper.py").write_text("value = 7")
    text = "import atexit, pickle, sys\nclass Own: pass\n"
    text += "atexit.register(lambda: pickle.dumps(Own()) and print(__name__, sys.argv[1:]))\n"
    Path("pack age/é.py").write_bytes(f"import helper\n{text}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert launch(Path("pack age/é.py"), "a b", 0.1).logs() == "__main__ ['a b', '0.1']\n"
    Path("package").mkdir()
    Path("package/helper.py").touch()
    Path("package/main.py").write_text(f"from . import helper\n{text}")
    run = hk.submit("-m", "package.main", "--ranks", ranks=1, quiet=True).wait()
    assert (run.logs(), run.results) == ("__main__ ['--ranks']\n", [None])


@pytest.mark.parametrize(
    "ending", ["import sys; sys.exit()", "raise SystemExit(0)", "import os; os._exit(0)"]
)
def test_exiting_with_zero_is_finishing(ending):
    run = launch_text(ending)
    assert run.state == "finished" and "No training step" in str(hk.table(run))


START = "import sys, torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"


@pytest.mark.parametrize(
    "text, cause, words",
    [
        (
            "if dist.get_rank():\n    1 / 0\ndist.barrier()",
            "exception",
            ["Rank 1", 'train.py", line 4', "1 / 0"],
        ),
        ("if dist.get_rank():\n    sys.exit(3)\ndist.barrier()", "exit", ["rank 1", "status 3", "line 4"]),
        ("sys.exit('no data')", "exit", ["exited with an error: no data"]),
        (
            "if dist.get_rank():\n    dist.all_reduce(torch.ones(1))",
            "deadlock",
            ["train.py, line 4", "all_reduce"],
        ),
        ("def broken(:", "exception", ["SyntaxError", "line 3"]),
    ],
)
def test_a_failure_names_the_rank_and_the_line(text, cause, words):
    with pytest.raises(hk.RunFailed) as failure:
        launch_text(START + text)
    assert failure.value.cause == cause
    assert all(word in str(failure.value) for word in words) and "hpcai_kit" not in str(failure.value)


@pytest.mark.parametrize(
    "command, options, words",
    [
        (["nothing.py"], {}, "no script .*nothing.py"),
        (["plain.py --fsdp"], {}, "arguments separately"),
        (["."], {}, "is a folder"),
        (["-m", "nothing.here"], {}, "no module nothing"),
        (["-m"], {}, "name of a module"),
        ([PLAIN, ["--fsdp"]], {}, "strings, paths or numbers"),
        ([PLAIN], {"backend": "gloo"}, "its own process group"),
        ([print], {"measure": False}, "is for a script"),
    ],
)
def test_what_is_refused(command, options, words):
    with pytest.raises(hk.UsageError, match=words):
        launch(*command, **options)


def test_a_script_with_its_own_meter_keeps_it():
    text = """
import torch, hpcai_kit as hk
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(1, 2)).sum().backward()
meter = hk.Meter(model, optimizer, label="mine")
for _ in range(3):
    with meter.step(samples=5):
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
"""
    summary = launch_text(text, ranks=1).summary
    assert (summary.label, summary.global_batch) == ("mine", 5)


def test_the_command():
    command = [*HPCAI, "launch", "--ranks", "2", "--device", "cpu", "--json", str(PLAIN)]
    done = subprocess.run([*command, "--steps", "4"], capture_output=True, text=True)
    assert len(json.loads(done.stdout)["loss"]) == 4 and done.returncode == 0
    done = subprocess.run(
        [*command, "--ranks", "2"], capture_output=True, text=True
    )  # this one is the script's
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert "unrecognized arguments: --ranks 2" in done.stderr.partition("exited with status 2")[2]
    assert done.stderr.count("unrecognized") == 1


def test_the_meter_takes_the_optimizer_that_accelerate_has_wrapped():
    def train():
        from accelerate import Accelerator

        model = torch.nn.Linear(4, 4)
        model, optimizer = Accelerator(cpu=True).prepare(model, torch.optim.AdamW(model.parameters()))
        meter = hk.Meter(model, optimizer)
        for _ in range(3):
            with meter.step(samples=1):
                model(torch.ones(1, 4)).sum().backward()
                optimizer.step()

    summary = launch(train, ranks=1).summary
    assert summary.largest["optimizer"] == 2 * 4 * 20 and "optimizer" in summary.phase_s
