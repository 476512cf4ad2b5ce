"""The ways to share training between devices. To add one, subclass `Strategy` and list it here."""

import pkgutil
from functools import cache

from hpcai_kit.training.strategies.base import Strategy

STRATEGIES = {  # each is imported on first use
    "single": "hpcai_kit.training.strategies.base:Single",
    "dp": "hpcai_kit.training.strategies.data_parallel:DP",
    "ddp": "hpcai_kit.training.strategies.replicated:DDP",
    "zero1": "hpcai_kit.training.strategies.replicated:Zero1",
    "fsdp": "hpcai_kit.training.strategies.sharded:FSDP",
    "hsdp": "hpcai_kit.training.strategies.sharded:HSDP",
    "tables": "hpcai_kit.dlrm.tables:PlacedTables",
}


@cache
def strategy_named(name: str) -> Strategy:
    return Strategy() if name == "auto" else pkgutil.resolve_name(STRATEGIES[name])()
