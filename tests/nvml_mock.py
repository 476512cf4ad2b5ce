"""A stand-in for libnvidia-ml, under the real `pynvml`: C signatures, units and return codes as in nvml.h.

Its readings are invented. They test the plumbing, and say nothing of any real GPU.
"""

import ctypes
import os
import time
from dataclasses import dataclass, field

import pynvml as nvml

CONSTANTS = {
    "nvmlDeviceGetEnforcedPowerLimit": 250_000,
    "nvmlDeviceGetPowerManagementDefaultLimit": 300_000,
    "nvmlDeviceGetMaxClockInfo": 1500,
    "nvmlDeviceGetTemperatureThreshold": 90,
}
READINGS = {
    "nvmlDeviceGetPowerUsage": "milliwatts",
    "nvmlDeviceGetTotalEnergyConsumption": "millijoules",
    "nvmlDeviceGetTemperature": "celsius",
    "nvmlDeviceGetCurrentClocksEventReasons": "reasons",
    "nvmlDeviceGetCurrentClocksThrottleReasons": "reasons",
}


@dataclass(eq=False)
class Device:
    uuid: str  # with its prefix, "GPU-" or "MIG-"
    name: str = "Stand-in GPU"
    percent: int = 90
    used: int = 3 * 2**30
    celsius: int = 60
    milliwatts: int = 200_000
    reasons: int = 0
    pids: list[int] = field(default_factory=lambda: [os.getpid()])
    volta_or_later: bool = True
    mig_mode: bool = False
    parent: "Device | None" = None  # of a MIG slice
    lost: bool = False
    counter: int | None = None  # millijoules since the driver was loaded; None: it follows the clock

    @property
    def millijoules(self):
        return int(time.monotonic() * self.milliwatts) if self.counter is None else self.counter


class Library:
    """`lacks`: functions that this driver does not export. `refuses`: the code that a function returns."""

    def __init__(self, *devices, lacks=(), refuses=None):
        self.devices, self.lacks, self.refuses = list(devices), lacks, refuses or {}
        self.initialised = False

    def install(self, setattr=setattr):
        setattr(nvml, "nvmlLib", self)
        setattr(nvml, "_nvmlGetFunctionPointer_cache", {})
        return self

    def __getattr__(self, name):
        if name in self.lacks or not (name in CONSTANTS | READINGS or hasattr(Library, "_" + name)):
            raise AttributeError(name)  # as dlsym fails
        return lambda *args: self.call(name, [getattr(arg, "_obj", arg) for arg in args])

    def call(self, name, args):
        if name in self.refuses:
            return self.refuses[name]
        if name != "nvmlInitWithFlags" and not self.initialised:
            return nvml.NVML_ERROR_UNINITIALIZED
        if name.startswith("nvmlDevice") and name != "nvmlDeviceGetHandleByUUID":
            args[0] = self.devices[ctypes.cast(args[0], ctypes.c_void_p).value - 1]
            if args[0].lost:
                return nvml.NVML_ERROR_GPU_IS_LOST
        if name not in CONSTANTS | READINGS:
            return getattr(self, "_" + name)(*args) or nvml.NVML_SUCCESS
        device = args[0]
        if device.parent:  # these take a board's handle only
            return nvml.NVML_ERROR_INVALID_ARGUMENT
        if "Energy" in name and not device.volta_or_later:
            return nvml.NVML_ERROR_NOT_SUPPORTED
        args[-1].value = CONSTANTS.get(name) or getattr(device, READINGS[name])
        return nvml.NVML_SUCCESS

    def point(self, handle, device):
        ctypes.c_void_p.from_buffer(handle).value = self.devices.index(device) + 1

    def _nvmlInitWithFlags(self, flags):
        self.initialised = True

    def _nvmlSystemGetDriverVersion(self, text, size):
        text.value = b"0.0-stand-in"

    def _nvmlDeviceGetHandleByUUID(self, uuid, handle):
        found = [device for device in self.devices if device.uuid.encode() == uuid.value]
        return self.point(handle, found[0]) if found else nvml.NVML_ERROR_NOT_FOUND

    def _nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, device, handle):
        return self.point(handle, device.parent) if device.parent else nvml.NVML_ERROR_INVALID_ARGUMENT

    def _nvmlDeviceGetName(self, device, text, size):
        text.value = device.name.encode()

    def _nvmlDeviceGetUUID(self, device, text, size):
        text.value = device.uuid.encode()

    def _nvmlDeviceGetMigMode(self, device, current, pending):
        current.value = pending.value = 1
        return None if device.mig_mode else nvml.NVML_ERROR_NOT_SUPPORTED

    def _nvmlDeviceGetUtilizationRates(self, device, rates):
        rates.gpu, rates.memory = device.percent, device.percent // 2
        return nvml.NVML_ERROR_NOT_SUPPORTED if device.parent or device.mig_mode else None

    def _nvmlDeviceGetMemoryInfo(self, device, memory):
        memory.total, memory.used, memory.free = 16 * 2**30, device.used, 16 * 2**30 - device.used
        return nvml.NVML_ERROR_NO_PERMISSION if device.mig_mode else None  # only root sees all slices

    def _nvmlDeviceGetClockInfo(self, device, clock, megahertz):
        megahertz.value = {nvml.NVML_CLOCK_SM: 1400, nvml.NVML_CLOCK_MEM: 900}[clock.value]

    def _nvmlDeviceGetTemperatureV(self, device, reading):
        reading.temperature = device.celsius

    def _nvmlDeviceGetComputeRunningProcesses_v3(self, device, count, processes):
        room, count.value = count.value, len(device.pids)
        if room < len(device.pids):
            return nvml.NVML_ERROR_INSUFFICIENT_SIZE
        for index, pid in enumerate(device.pids):
            processes[index].pid = pid
        return None
