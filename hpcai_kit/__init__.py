"""From one GPU to many nodes: launch ranks from a notebook, measure them, and draw what was saved.

The public names are imported on first use, so that `import hpcai_kit` does not wait for torch.
"""

import sys
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "errors": ["KitError", "UsageError"],
    "launcher": ["RunFailed", "device", "site"],
    "experiments.launching": ["Run", "launch", "open_run", "reserve", "runs", "submit"],
    "measure": ["Meter"],
    "workloads": ["Workload", "workload"],
    "training": ["Recipe", "precision_stand_in"],
    "experiments.sizing": ["workload_for"],
    "experiments.train": ["train"],
    "experiments.predict": ["export", "predict"],
    "experiments.ladder": ["ladder", "recorded"],
    "experiments.scaling": ["scaling"],
    "experiments.dry_run": ["dry_run"],
    "experiments.contest": ["Contest"],
    "experiments.gradients": ["compare_gradients"],
    "experiments.diagnosing": ["diagnose"],
    "experiments.planning": ["plan"],
    "views.tables": ["table"],
    "experiments.bench": ["bench"],
    "views.bench": ["compare_benchmarks"],
    "experiments.backends": ["compare_backends"],
    "experiments.calibration": ["calibrate"],
    "views.plots": [
        "plot_backends",
        "plot_maps",
        "plot_memory",
        "plot_plan",
        "plot_savings",
        "plot_scaling",
        "plot_sweep",
        "plot_telemetry",
        "plot_timeline",
        "plot_traffic",
    ],
    "course": ["check", "progress"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__


if "ipykernel" in sys.modules:  # in a notebook a launch is sure to follow
    import_module(f"{__name__}.experiments.launching").warm_up()
