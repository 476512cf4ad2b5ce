"""The global settings of torch and of `logging`, which a function in the kernel takes for granted."""

import logging
import sys
from contextlib import suppress
from typing import Any

_CUDNN = ("enabled", "benchmark", "deterministic", "allow_tf32")


def read() -> dict[str, Any]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    levels = {name: found.level for name, found in loggers.items() if isinstance(found, logging.Logger)}
    formatters = [handler.formatter for handler in logging.root.handlers]
    plain = [found for found in formatters if type(found) is logging.Formatter]
    settings: dict[str, Any] = {"levels": {name: level for name, level in levels.items() if level}}
    settings["formatter"] = next(iter(plain), None)
    if torch := sys.modules.get("torch"):
        settings["dtype"] = str(torch.get_default_dtype()).removeprefix("torch.")
        settings["deterministic"] = torch.get_deterministic_debug_mode()  # off, warn or raise
        settings["anomalies"] = torch.is_anomaly_enabled()
        for name in _CUDNN:
            with suppress(RuntimeError):  # TF32 was set for each operator, and so has no one value
                settings[f"cudnn.{name}"] = getattr(torch.backends.cudnn, name)
        with suppress(RuntimeError):
            settings["precision"] = torch.get_float32_matmul_precision()
    return settings


def restore(settings: dict[str, Any]) -> None:
    import torch

    for name, level in settings["levels"].items():
        logging.getLogger(name).setLevel(level)
    # Whatever the kernel's handlers write to, a rank has its log. This handler is used only where there is no
    # other, so the function can still call `logging.basicConfig` itself.
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(settings["formatter"])
    if "dtype" not in settings:
        return
    torch.set_default_dtype(getattr(torch, settings["dtype"]))
    torch.set_deterministic_debug_mode(settings["deterministic"])
    torch.set_anomaly_enabled(settings["anomalies"])
    for name in _CUDNN:
        if (value := settings.get(f"cudnn.{name}")) not in (None, getattr(torch.backends.cudnn, name)):
            setattr(torch.backends.cudnn, name, value)
    if settings.get("precision", "highest") != "highest":
        torch.set_float32_matmul_precision(settings["precision"])
