from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

import hpcai_kit as hk
from hpcai_kit.course.pictures.lesson_10 import ladder_on_paper, planned_ladder


def test_workload(examine):
    def from_a_list(make_model, x, y, reduce=torch.mean, batch_size=48):
        def loss(model, batch):
            return reduce(F.nll_loss(model(batch["x"]).log_softmax(1), batch["y"], reduction="none"))

        data = [{"x": features, "y": label} for features, label in zip(x, y, strict=True)]
        return hk.Workload(make_model, data, loss, batch_size=batch_size, lr=0.0003)

    def one_model(make_model, x, y):
        model = make_model()
        return from_a_list(lambda: model, x, y)

    wrong = {
        one_model: "the same model each time",
        partial(from_a_list, reduce=torch.sum): "the sum over the batch",
        partial(from_a_list, batch_size=32): "Use the script's",
    }
    examine("10.workload", right=[from_a_list], wrong=wrong)


def test_port(examine):
    def by_hand(model, data, batch_size, epochs, *, share=True, reshuffle=True, divide_by=2):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(epochs):
            order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch * reshuffle))
            for batch in order.split(batch_size):
                x, y = data[batch.chunk(2)[dist.get_rank()] if share else batch]
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                for p in model.parameters() if divide_by else []:
                    dist.all_reduce(p.grad.div_(divide_by))
                optimizer.step()

    wrong = {
        partial(by_hand, share=False): "share out the samples",
        lambda model, data, size, epochs: by_hand(model, data, 2 * size, epochs): "the global batch is 8",
        partial(by_hand, reshuffle=False): "the same order",
        partial(by_hand, divide_by=None): "nothing averages",
        partial(by_hand, divide_by=1): "not with one process",
    }
    examine("10.port", right=[by_hand], wrong=wrong)


def test_budget(examine):
    def choosing(wide, deep):
        return lambda: {"wide": wide, "deep": deep}

    fsdp, checkpointed = hk.Recipe("fsdp"), hk.Recipe(activation_checkpointing=True)
    wrong = {
        choosing(checkpointed, checkpointed): "Most of that is model state",
        choosing(fsdp, fsdp): "Most of that is activations",
        choosing(hk.Recipe("fsdp", "bf16"), checkpointed): "One setting is enough",
        choosing(hk.Recipe(optimizer="sgd"), checkpointed): "not a setting",
    }
    examine("10.budget", right=[choosing(fsdp, hk.Recipe(accumulation=8))], wrong=wrong)


def test_the_ladder_on_paper_counts_as_the_lesson_does():
    rungs = ladder_on_paper(parameters=1000, activations=8000, ranks=4)
    assert sum(rungs["one device"].values()) == 16 * 1000 + 8000
    assert sum(rungs["DDP"].values()) == 16 * 1000 + 2000
    assert sum(rungs["FSDP"][kind] for kind in ("parameters", "gradients", "optimizer")) == 4 * 1000


def test_the_predicted_ladder_bears_out_the_lesson():
    one, ddp, fsdp, bf16, top = rungs = planned_ladder("gpt2-xl", global_batch=8, node_gbps=400)
    assert {rung.source for rung in rungs} == {"predicted"} and (top.ranks, top.nodes) == (8, 2)
    assert one.peak_bytes > ddp.peak_bytes > fsdp.peak_bytes > bf16.peak_bytes > top.peak_bytes
    assert 4 < one.step_s / ddp.step_s < 8 and 4 < fsdp.step_s / bf16.step_s < 16 and bf16.step_s < top.step_s
    too_large = planned_ladder("gpt3-6.7b", global_batch=8, node_gbps=400)
    assert [rung.step_s is None for rung in too_large if rung.out_of_memory] == [True, True]
