"""What a node server tells a fresh process. This module imports no torch, unlike `rank`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankSpec:
    """Tells a fresh process which rank to become."""

    folder: str
    rank: int
    env: dict[str, str]
