"""GPUs as NVML sees them. A reading that the driver refuses is left out, and its reason is kept."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from hpcai_kit.records import Event

# The bits of nvmlDeviceGetCurrentClocksEventReasons. Bit 0 says that the GPU is idle, which slows nothing.
_THROTTLES = {
    0x002: "application_clocks",
    0x004: "sw_power_cap",
    0x008: "hw_slowdown",
    0x010: "sync_boost",
    0x020: "sw_thermal",
    0x040: "hw_thermal",
    0x080: "hw_power_brake",
    0x100: "display_clocks",
}
_HIGHEST = ("memory_bytes", "temperature_c")  # over the polls of a line; other gauges give their mean
_MAX_PIDS = 32
_DEPRECATED = 26  # NVML_ERROR_DEPRECATED, which older packages have no name for


class _Nvml:
    def __init__(self) -> None:
        self.ready, self.why = False, ""
        try:
            import pynvml
        except ImportError:  # a container may bring its own packages
            self.why = "NVML: the package nvidia-ml-py is not installed"
            return
        self.api = pynvml
        self.ask("nvmlInit")
        self.ready = not self.why

    def ask(self, names: str, *args: Any) -> Any:
        """The answer of the first of these functions that the driver has. Else None, and `why` says why."""
        api = self.api
        for name in names.split():
            try:
                return getattr(api, name)(*args)
            except (api.NVMLError_FunctionNotFound, api.NVMLLibraryMismatchError, AttributeError) as error:
                self.why = f"NVML: {error}"  # the driver, or its Python package, is older than this name
            except api.NVMLError as error:
                self.why = f"NVML: {error}"
                if error.value != _DEPRECATED:
                    break
        return None


def _scaled(value: float | None, per_unit: int) -> float | None:
    return None if value is None else value / per_unit


class _Gpu:
    def __init__(self, nvml: _Nvml, uuid: str, handle: Any) -> None:
        self._nvml, self.uuid, self._handle = nvml, uuid, handle
        self.missing: dict[str, str] = {}
        self._told: dict[str, str] = {}
        # A MIG slice has its own memory and processes. Power, heat and clocks are the whole board's.
        sliced = uuid.startswith("MIG-")
        self._board = nvml.ask("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle) if sliced else handle
        self._board = self._board or handle
        self._mig = sliced or (nvml.ask("nvmlDeviceGetMigMode", handle) or [0])[0] == 1
        self._counter_mj: int | None = nvml.ask("nvmlDeviceGetTotalEnergyConsumption", self._board)
        self._joules = 0.0
        self._energy_known = False
        self._last_power: tuple[float, float] | None = None  # when, and watts
        self._gauges: defaultdict[str, list[float]] = defaultdict(list)
        self._reasons: list[int] = []

    def _ask(self, key: str, names: str, *args: Any, of_slice: bool = False) -> Any:
        answer = self._nvml.ask(names, self._handle if of_slice else self._board, *args)
        if answer is None:
            self.missing[key] = self._nvml.why
        return answer

    def describe(self) -> Event:
        ask, api, board = self._nvml.ask, self._nvml.api, self._board
        name, memory = ask("nvmlDeviceGetName", self._handle), ask("nvmlDeviceGetMemoryInfo", self._handle)
        method = "counter" if self._counter_mj is not None else "power samples"
        if self._counter_mj is None and self._ask("energy_j", "nvmlDeviceGetPowerUsage") is None:
            method = ""
        # A GH200's counter is of the whole module, with its CPU and the CPU's memory.
        scope = "module" if "GH200" in (name or "") and method == "counter" else "board"
        return {
            "uuid": self.uuid,
            "board": ask("nvmlDeviceGetUUID", board) or self.uuid,
            "name": name,
            "memory_bytes": memory and memory.total,
            "power_limit_w": _scaled(ask("nvmlDeviceGetEnforcedPowerLimit", board), 1000),
            "power_default_w": _scaled(ask("nvmlDeviceGetPowerManagementDefaultLimit", board), 1000),
            "max_sm_mhz": ask("nvmlDeviceGetMaxClockInfo", board, api.NVML_CLOCK_SM),
            "slowdown_c": ask(
                "nvmlDeviceGetTemperatureThreshold", board, api.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
            ),
            "mig": self._mig,
            "energy_method": method or None,
            "energy_scope": scope if method else None,
        }

    def poll(self) -> None:
        api = self._nvml.api
        power = _scaled(self._ask("power_w", "nvmlDeviceGetPowerUsage"), 1000)
        self._add_energy(power)
        use = self._ask("utilization", "nvmlDeviceGetUtilizationRates", of_slice=True)
        memory = self._ask("memory_bytes", "nvmlDeviceGetMemoryInfo", of_slice=True)
        thermometer = "nvmlDeviceGetTemperature nvmlDeviceGetTemperatureV"
        for key, value in {
            "utilization": use and use.gpu / 100,
            "memory_utilization": use and use.memory / 100,
            "memory_bytes": memory and memory.used,
            "temperature_c": self._ask("temperature_c", thermometer, api.NVML_TEMPERATURE_GPU),
            "power_w": power,
            "sm_mhz": self._ask("sm_mhz", "nvmlDeviceGetClockInfo", api.NVML_CLOCK_SM),
            "memory_mhz": self._ask("memory_mhz", "nvmlDeviceGetClockInfo", api.NVML_CLOCK_MEM),
        }.items():
            if value is not None:
                self._gauges[key].append(value)
        reasons = "nvmlDeviceGetCurrentClocksEventReasons nvmlDeviceGetCurrentClocksThrottleReasons"
        if (bits := self._ask("throttle", reasons)) is not None:
            self._reasons.append(bits)

    def _add_energy(self, power: float | None) -> None:
        if self._counter_mj is not None:
            counter = self._ask("energy_j", "nvmlDeviceGetTotalEnergyConsumption")
            self._energy_known = counter is not None
            if counter is not None:
                self._joules += max(0, counter - self._counter_mj) / 1000
                self._counter_mj = counter
            return
        self._energy_known = power is not None
        if power is not None:  # there is no counter before Volta: take the area under the power
            now = time.monotonic()
            then, before = self._last_power or (now, power)
            self._joules += (now - then) * (before + power) / 2
            self._last_power = now, power

    def read(self, own_pids: set[int]) -> Event:
        """All polls since the last reading, as one."""
        values: Event = {"uuid": self.uuid}
        for key, polled in self._gauges.items():
            values[key] = max(polled) if key in _HIGHEST else round(sum(polled) / len(polled), 3)
        if self._energy_known:
            values["energy_j"] = round(self._joules, 3)
        if self._reasons:
            seen = Counter(name for bits in self._reasons for bit, name in _THROTTLES.items() if bits & bit)
            values["throttle"] = {name: round(count / len(self._reasons), 3) for name, count in seen.items()}
        self._gauges.clear()
        self._reasons.clear()
        running = self._ask("processes", "nvmlDeviceGetComputeRunningProcesses", of_slice=True)
        if running is not None:
            pids = {process.pid for process in running}
            values |= {"processes": len(pids), "other_pids": sorted(pids - own_pids)[:_MAX_PIDS]}
            values["own_process_seen"] = os.getpid() in pids  # in a container NVML may give the host's pids
        if self.missing != self._told:  # such as a GPU that has fallen off the bus
            values["missing"] = self._told = dict(self.missing)
        return values


class Gpus:
    """`watched` are sampled, and `given` only listed. Both are CUDA's UUIDs: its indices are not NVML's."""

    def __init__(self, watched: Sequence[str], given: Sequence[str]) -> None:
        self._gpus: list[_Gpu] = []
        self._facts: Event = {"gpu": None, "gpus_given": [], "devices": [], "driver": None}
        self.missing: dict[str, str] = {}
        if not watched:
            return
        nvml = _Nvml()
        found = {uuid: _find(nvml, uuid) for uuid in dict.fromkeys([*given, *watched])}
        why = nvml.why if not nvml.ready else "NVML does not know a GPU that CUDA names"
        for name, handle in (found[uuid] for uuid in watched):
            if handle is None:
                self.missing["gpus"] = why
            else:
                self._gpus.append(_Gpu(nvml, name, handle))
        self._facts = {
            "gpu": found[watched[0]][0],
            "gpus_given": [found[uuid][0] for uuid in given],
            "devices": [gpu.describe() for gpu in self._gpus],
            "driver": nvml.ask("nvmlSystemGetDriverVersion") if nvml.ready else None,
        }
        self.poll()  # so that the description can say what this driver will not tell
        self.read(set())
        for gpu in reversed(self._gpus):
            self.missing |= gpu.missing

    def describe(self) -> Event:
        return self._facts

    def poll(self) -> None:
        for gpu in self._gpus:
            gpu.poll()

    def read(self, own_pids: set[int]) -> list[Event]:
        return [gpu.read(own_pids) for gpu in self._gpus]


def _find(nvml: _Nvml, uuid: str) -> tuple[str, Any]:
    """NVML's name for a device, and its handle. CUDA omits the prefix that tells a board from a slice."""
    for name in (f"GPU-{uuid}", f"MIG-{uuid}") if nvml.ready else ():
        if (handle := nvml.ask("nvmlDeviceGetHandleByUUID", name)) is not None:
            return name, handle
    return f"GPU-{uuid}", None
