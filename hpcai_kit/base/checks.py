"""Checks of the numbers and names that users pass. Each raises a `UsageError` that names the argument."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from hpcai_kit.base.errors import UsageError


def require_count(name: str, value: Any, least: int = 1, limit: float = math.inf) -> int:
    """The value as an `int`. NumPy's integers pass, and booleans do not."""
    whole = type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))
    if not whole or not least <= value <= limit:
        limits = f"of at least {least}" if limit == math.inf else f"from {least} to {limit:,}"
        raise UsageError(f"{name} must be a whole number {limits}, not {value!r:.60}.")
    return int(value)


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else require_count(name, value, least)


def require_amount(name: str, value: Any, between: tuple[float, float] | None = None) -> None:
    """A finite number: above zero, or else `between` two limits."""
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (between[0] <= number <= between[1] if between else 0 < number < math.inf):
        limits = "from {:g} to {:g}".format(*between) if between else "above zero"
        raise UsageError(f"{name} must be a number {limits}, not {value!r:.60}.")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        names = [str(choice) for choice in choices]
        close = difflib.get_close_matches(str(value)[:100], names, n=1, cutoff=0.75)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UsageError(f"{name} must be one of {', '.join(names)}, not {value!r}.{hint}")
