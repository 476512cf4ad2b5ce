"""Layouts as input for the ASTRA-sim network simulator, and its verdict on them. See docs/calibrating.md."""

from hpcai_kit.planner.astra.exporting import export
from hpcai_kit.planner.astra.simulating import Simulated, rerank

__all__ = ["Simulated", "export", "rerank"]
