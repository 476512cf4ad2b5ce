"""Drawings for 10_savings."""

from dataclasses import replace

from matplotlib.figure import Figure

from hpcai_kit import planner
from hpcai_kit.course.pictures.memory_bars import stacked_bars
from hpcai_kit.measure.summary import Summary
from hpcai_kit.savings.plots.savings import plot_savings

_BLOCKS, _SAVED_PER_BLOCK = 24, 16  # a transformer block saves about 16 tensors the size of its input


def ladder_on_paper(parameters: float, activations: float, ranks: int) -> dict[str, dict[str, float]]:
    """A rank's bytes by kind in each configuration. `activations` is the global batch's bytes in fp32."""
    copy = 4 * parameters
    state = {"parameters": copy, "gradients": copy, "optimizer": 2 * copy}
    one = state | {"activations": activations, "other": 0}
    ddp = one | {"activations": activations / ranks}
    # Whole for a moment: the block at work, the next one, and a block's gradient.
    fsdp = ddp | {kind: size / ranks for kind, size in state.items()} | {"other": 3 * copy / _BLOCKS}
    bf16 = fsdp | {"activations": fsdp["activations"] / 2, "other": fsdp["other"] / 2}
    kept = 1 / _SAVED_PER_BLOCK + 1 / _BLOCKS  # each block's input, and the inside of one block
    top = bf16 | {"activations": bf16["activations"] * kept}
    return {"one device": one, "DDP": ddp, "FSDP": fsdp, "+ bf16": bf16, "+ checkpointing": top}


def predicted_ladder(million_parameters: int = 100, activations_GiB: int = 64, ranks: int = 4) -> Figure:
    rungs = ladder_on_paper(1e6 * million_parameters, activations_GiB * 2**30, ranks)
    return stacked_bars(
        rungs,
        f"Predicted memory per rank: {million_parameters:,} million parameters on {ranks} ranks",
        f"Arithmetic for AdamW and a transformer of {_BLOCKS} blocks, "
        "with every kind at its largest at once.",
    )


def planned_ladder(model: str, global_batch: int, node_gbps: float) -> list[Summary]:
    """The configurations of `hk.ladder` on two nodes of four A100s, by the planner. It has no model of DP."""
    nodes = planner.cluster("a100_80gb", gpus=8, gpus_per_node=4, node_gbps=node_gbps)
    ddp = planner.Layout(
        dp=8, micro_batch=global_batch // 8, precision="fp32", overlap=True, bucket_view=True
    )
    bf16 = replace(ddp, zero=3, precision="autocast")
    layouts = {
        "one device": replace(ddp, dp=1, micro_batch=global_batch),
        "DDP": ddp,
        "FSDP": replace(ddp, zero=3),
        "+ bf16": bf16,
        "+ checkpointing": replace(bf16, recompute="full"),
    }
    sizes, rungs = planner.model(model), []
    job = f"{model}, sequences of {sizes.seq:,} tokens, on {nodes}. fp32 does not use the tensor cores"
    for label, layout in layouts.items():
        found = planner.estimate(sizes, replace(nodes, gpus=layout.gpus), layout, global_batch)
        rung = Summary(
            label,
            "predicted",
            notes=[job],
            device="cuda",
            ranks=layout.gpus,
            nodes=found.cluster.nodes,
            global_batch=global_batch,
            budget_bytes=None if found.fits else round(nodes.device.usable_bytes),
            out_of_memory=not found.fits,
        )
        if found.fits:
            held = {kind: round(size) for kind, size in found.memory._asdict().items()}
            rung = replace(rung, step_s=found.step_s, phase_s={"communication": found.communication_s})
            rung = replace(rung, peak_bytes=sum(held.values()), at_peak=held)
        rungs.append(rung)
    return rungs


def ladder_on_a100s(model: str = "gpt2-xl", global_batch: int = 8, node_gbps: int = 400) -> Figure:
    return plot_savings(planned_ladder(model, global_batch, node_gbps))
