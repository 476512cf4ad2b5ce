"""Setting a site up: draft its file, ask the doctor, rehearse."""

from pathlib import Path

import pytest
import torch

import hpcai_kit as hk
from hpcai_kit.doctor.examine import examine
from hpcai_kit.launcher.drafting import draft

pytestmark = pytest.mark.cluster


def test_the_example_site_is_rehearsed_in_one_job(cluster, tmp_path):
    submitted = cluster.calls("sbatch")
    findings = list(examine(str(Path(__file__).parents[2] / "sites/slurm.toml"), tmp_path))
    by_check = {finding.check: finding for finding in findings}
    assert not [finding for finding in findings if finding.level == "fail"]
    assert "across 2 nodes" in by_check["all-reduce"].detail and "eth0" in by_check["all-reduce"].detail
    assert all(by_check[name].level == "ok" for name in ("DP", "DDP", "ZeRO-1", "FSDP", "HSDP"))
    for name in ("ladder", "scaling"):
        recording = hk.recorded(tmp_path / f"{name}.json")
        assert {summary.source for summary in recording} == {"recorded"}
        assert max(summary.ranks for summary in recording) == 4
    assert cluster.calls("sbatch") == submitted + 1


def test_a_draft_from_sinfo_runs_and_the_doctor_sees_through_the_pretend_gpus(cluster, tmp_path):
    (file := tmp_path / "drafted.toml").write_text(draft())
    assert (hk.site(file).partition, hk.site(file).ranks, hk.site(file).device) == ("debug", 4, "cuda")
    if torch.cuda.is_available():
        pytest.skip("this machine has real GPUs")
    failures = {finding.check: finding.detail for finding in examine(str(file)) if finding.level == "fail"}
    assert failures["GPUs on node2"] == "torch sees 0 of 2 GPUs (CUDA_VISIBLE_DEVICES=0,1)"


@pytest.mark.parametrize(
    ("line", "words"), [("partition = 'gpu'", "one of: debug"), ("interface = 'ib0'", "it has: eth0")]
)
def test_a_wrong_site_file_gets_a_remedy(cluster, line, words):
    last = list(examine(str(cluster.site_with(line))))[-1]
    assert last.level == "fail" and last.remedy and words in last.detail + last.remedy
