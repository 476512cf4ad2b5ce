"""What a rank's CPU and GPU were doing while it ran. See docs/diagnosing.md."""

from hpcai_kit.measure.telemetry.sampler import Sampler, current, mark

__all__ = ["Sampler", "current", "mark"]
