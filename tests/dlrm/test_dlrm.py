import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import hpcai_kit as hk
from hpcai_kit.base.errors import UsageError
from hpcai_kit.dlrm.model import pairwise_dots
from hpcai_kit.workloads.auc import auc

SCORES = st.one_of(st.integers(-2, 2).map(float), st.floats(-1e6, 1e6))  # ties are common


@given(st.lists(st.tuples(SCORES, st.booleans()), max_size=60), SCORES, SCORES)
def test_auc_is_scikit_learns(samples, a_positive, a_negative):
    scores, labels = zip(*samples, (a_positive, True), (a_negative, False), strict=True)
    ours = auc(torch.tensor(scores, dtype=torch.float64), torch.tensor(labels))
    assert ours == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)


def test_auc_stays_exact_with_more_pairs_than_32_bits_count():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (200_000,), generator=generator)
    scores = (torch.randn(200_000, generator=generator) + labels).bfloat16()
    assert auc(scores, labels) == pytest.approx(roc_auc_score(labels, scores.float()), abs=1e-12)


@pytest.mark.parametrize(("scores", "labels"), [([1, 2], [1, 1]), ([1, 2], [0, 0]), ([math.nan, 2], [0, 1])])
def test_auc_is_not_a_number_where_it_has_no_meaning(scores, labels):
    assert math.isnan(auc(torch.tensor(scores), torch.tensor(labels)))


def test_the_interaction_has_each_pair_once():
    vectors = torch.tensor([[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]])
    assert pairwise_dots(vectors).tolist() == [[11, 17, 39]]


def test_options_of_a_table_are_refused_for_other_workloads():
    with pytest.raises(UsageError, match="dlrm"):
        hk.workload("gpt", label="late")


@pytest.mark.slow
def test_the_defaults_reach_the_target_on_flights():
    summary = hk.train("dlrm", ranks=2, device="cpu", quiet=True).summary
    assert summary.recipe["strategy"] == "tables"
    assert summary.metrics["auc"] >= 0.885
