"""How to train. A recipe changes what a step costs; the optimizer's settings change what is learned."""

import math
from dataclasses import KW_ONLY, dataclass, replace

from hpcai_kit.base.checks import require_amount, require_count
from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.units import counted, parse_bytes
from hpcai_kit.training.strategies import STRATEGIES, strategy_named

CHOICES = {
    "strategy": ("auto", *STRATEGIES),
    "precision": ("fp32", "bf16", "fp16"),
    "activation_checkpointing": ("none", "full", "selective"),
    "optimizer": ("adamw", "sgd", "lazy_adamw"),
    "schedule": ("constant", "cosine"),
    "pipeline_schedule": ("1f1b", "gpipe"),
}


@dataclass(frozen=True)
class Recipe:
    """For example `Recipe("fsdp", "bf16", activation_checkpointing="full")`. See docs/training.md."""

    strategy: str = "auto"  # "single" on one rank and "ddp" on more; or dp, zero1, fsdp, hsdp
    precision: str = "fp32"  # or "bf16", or "fp16" with loss scaling
    _: KW_ONLY
    activation_checkpointing: str | bool = "none"  # "full" (or True), or "selective"
    accumulation: int = 1  # a rank works through its share of the batch in this many pieces
    clip: float | None = None  # the most that the whole gradient's norm may be
    optimizer: str = "adamw"  # or "sgd"; under "tables", "lazy_adamw" updates only the rows that were read
    schedule: str = "constant"  # of the learning rate; "cosine" lowers it towards zero at the last step
    warmup: int = 0  # steps over which the learning rate first rises
    tf32: bool = False  # multiply fp32 matrices on tensor cores, on NVIDIA GPUs from Ampere on
    compile: bool = False
    workers: int = 0  # loader processes per rank
    memory_budget: int | str | None = None  # per rank: bytes, or text such as "200MiB"
    shard_ranks: int | None = None  # hsdp: how many ranks share one copy of the model; by default a node's
    tp: int = 1  # tensor parallelism: this many ranks split each layer
    sequence_parallel: bool = False  # between the layers, those ranks also split the tokens
    pp: int = 1  # pipeline parallelism: the layers are dealt into this many stages
    pipeline_schedule: str = "1f1b"  # or "gpipe"
    microbatches: int | None = None  # that each piece of the batch is cut into; by default up to 4 x pp

    def __post_init__(self) -> None:
        if self.activation_checkpointing is None or isinstance(self.activation_checkpointing, bool):
            mode = "full" if self.activation_checkpointing else "none"
            object.__setattr__(self, "activation_checkpointing", mode)
        if str(self.schedule).lower() in CHOICES["pipeline_schedule"]:
            raise UsageError(f"schedule is the learning rate's. Give {self.schedule!r} as pipeline_schedule.")
        for name, allowed in CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str) or value.lower() not in allowed:
                raise UsageError(f"{name} cannot be {value!r}. Choose from: {', '.join(allowed)}.")
            object.__setattr__(self, name, value.lower())
        require_count("accumulation", self.accumulation)
        require_count("workers", self.workers, least=0)
        require_count("warmup", self.warmup, least=0)
        for name in ("tf32", "compile", "sequence_parallel"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False; got {getattr(self, name)!r}.")
        if self.clip is not None:
            require_amount("clip", self.clip)
        if self.memory_budget is not None:
            object.__setattr__(self, "memory_budget", parse_bytes(self.memory_budget))
        if self.shard_ranks is not None:
            require_count("shard_ranks", self.shard_ranks)
            if self.strategy != "hsdp":
                raise UsageError('shard_ranks belongs to strategy="hsdp"; "fsdp" shards over all ranks.')
        if self.optimizer == "lazy_adamw" and self.strategy not in ("tables", "auto"):
            raise UsageError('optimizer="lazy_adamw" needs the sparse gradients of strategy="tables".')
        if self.compile and self.strategy == "dp":
            raise UsageError('"dp" copies the model at every step, so it cannot be compiled. Use "ddp".')
        self._check_degrees()

    def _check_degrees(self) -> None:
        require_count("tp", self.tp)
        require_count("pp", self.pp)
        if self.sequence_parallel and self.tp == 1:
            raise UsageError("sequence_parallel splits the tokens over the tensor ranks: give tp=2 or more.")
        if self.pp == 1 and (self.microbatches is not None or self.pipeline_schedule != "1f1b"):
            raise UsageError("microbatches and pipeline_schedule belong to a pipeline: give pp=2 or more.")
        if self.microbatches is not None:
            require_count("microbatches", self.microbatches)
            if self.microbatches < self._fewest_microbatches:
                raise UsageError(
                    f"1F1B needs a micro-batch for each stage: microbatches={self.pp} or more. "
                    'pipeline_schedule="gpipe" takes any number.'
                )
        for name, degree in (("tp", self.tp), ("pp", self.pp)):
            if degree > 1 and name not in strategy_named(self.strategy).works_with:
                raise UsageError(f'"{self.strategy}" cannot be combined with {name}. Use "ddp" or "fsdp".')

    @property
    def _fewest_microbatches(self) -> int:
        return self.pp if self.pipeline_schedule == "1f1b" else 1

    @property
    def model_ranks(self) -> int:
        """How many ranks work on the same samples. The strategy applies between such groups."""
        return self.tp * self.pp

    def share_of(self, rank: int, ranks: int) -> tuple[int, int]:
        """Which share of each batch is this rank's, and how many shares there are."""
        shares = ranks // self.model_ranks
        return rank // self.tp % shares, shares

    def speaks_for_share(self, rank: int, ranks: int) -> bool:
        """True on one of the ranks that have the same samples, so that their results count once."""
        return rank % self.tp == 0 and rank < ranks // self.pp

    @property
    def budget_bytes(self) -> int | None:
        return None if self.memory_budget is None else int(self.memory_budget)

    @property
    def sharded(self) -> bool:
        """Whether a rank holds only a part of each parameter."""
        return strategy_named(self.strategy).sharded

    @property
    def label(self) -> str:
        """Such as "FSDP + bf16 + checkpointing"."""
        order = "GPipe" if self.pipeline_schedule == "gpipe" else "1F1B"
        order += f" ×{self.microbatches}" if self.microbatches else ""
        named = self.model_ranks == 1 or self.strategy not in ("auto", "single")
        parts = {
            "auto" if self.strategy == "auto" else STRATEGIES[self.strategy].label: named,
            f"TP {self.tp}": self.tp > 1,
            "SP": self.sequence_parallel,
            f"PP {self.pp} ({order})": self.pp > 1,
            "TF32": self.tf32,
            self.precision: self.precision != "fp32",
            "checkpointing": self.activation_checkpointing == "full",
            "selective checkpointing": self.activation_checkpointing == "selective",
            f"accumulation ×{self.accumulation}": self.accumulation > 1,
            "compile": self.compile,
        }
        return " + ".join(text for text, shown in parts.items() if shown)

    def lr_factor(self, done: int, steps: int) -> float:
        """The learning rate after `done` of `steps` steps, as a fraction of its peak."""
        if done < self.warmup:
            return (done + 1) / self.warmup
        if self.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * min(1, (done - self.warmup) / max(1, steps - self.warmup)))) / 2

    def on(self, devices: int, nodes: int, batch_size: int) -> "Recipe":
        """This recipe with nothing left open, for so many devices. Refuses what cannot work there."""
        if devices % self.model_ranks:
            raise UsageError(f"tp={self.tp} × pp={self.pp} does not divide {counted(devices, 'rank')}.")
        if self.model_ranks > 1:
            return self._split_on(devices // self.model_ranks, nodes, batch_size)
        strategy = self.strategy if self.strategy != "auto" else "single" if devices == 1 else "ddp"
        if strategy == "single" and devices > 1:
            raise UsageError(f'"single" trains on one device, not {devices}. Use "ddp", or one rank.')
        if strategy == "dp" and nodes > 1:
            raise UsageError('"dp" is one process, so it cannot span nodes. Use "ddp".')
        if batch_size < devices * self.accumulation:
            pieces = f" in {self.accumulation} pieces each" if self.accumulation > 1 else ""
            raise UsageError(
                f"A global batch of {batch_size} is too small for {counted(devices, 'device')}{pieces}. "
                f"It needs at least {devices * self.accumulation} samples."
            )
        if strategy != "hsdp":
            return replace(self, strategy=strategy)
        # On one node, two copies show the idea, as long as each is still sharded.
        copies = nodes if nodes > 1 else 2 if devices >= 4 and devices % 2 == 0 else 1
        shard_ranks = self.shard_ranks or devices // copies
        if devices % shard_ranks:
            raise UsageError(f"shard_ranks={shard_ranks} does not divide {counted(devices, 'rank')}.")
        return replace(self, shard_ranks=shard_ranks)

    def _split_on(self, shares: int, nodes: int, batch_size: int) -> "Recipe":
        """The strategy sees each group of tp x pp ranks as one device."""
        if self.strategy == "single" and shares > 1:
            raise UsageError(f'"single" is one copy of the model: use {self.model_ranks} ranks, or "ddp".')
        fewest = self.microbatches or self._fewest_microbatches
        if batch_size < (needed := shares * self.accumulation * fewest):
            raise UsageError(
                f"A global batch of {batch_size} is too small. It needs at least {needed} samples: "
                f"{shares} data-parallel × {self.accumulation} accumulated × {fewest} micro-batches."
            )
        between = Recipe(self.strategy, shard_ranks=self.shard_ranks)
        between = between.on(shares, math.gcd(shares, max(1, nodes // self.pp)), batch_size)
        microbatches = self.microbatches
        if self.pp > 1 and microbatches is None:
            piece = batch_size // (shares * self.accumulation)
            counts = range(min(self.pp, piece), min(4 * self.pp, piece) + 1)
            microbatches = max(counts, key=lambda count: (piece % count == 0, count))  # even, if it can be
        return replace(
            self, strategy=between.strategy, shard_ranks=between.shard_ranks, microbatches=microbatches
        )
