"""A GPU's power limit and clocks, as NVML and the simulator both offer them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol, runtime_checkable

import pynvml
import torch

from megaplug.energy.telemetry import NvmlSensor, Sensor, uuid_of
from megaplug.errors import ControlError

_REFUSALS = (
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
)


class RefusedError(ControlError):
    """The call has changed nothing."""


@runtime_checkable
class Gpu(Sensor, Protocol):
    """Every call raises ControlError if it fails."""

    uuid: str | None  # None if no setting outlives this process

    def power_limit_w(self) -> float: ...

    def lowest_power_limit_w(self) -> float: ...

    def set_power_limit_w(self, watts: float) -> None: ...

    def clocks_mhz(self) -> list[int]:
        """Those that may be set, from the highest down."""

    def clocks_are_held(self) -> bool:
        """Whether someone's setting keeps them down now."""

    def lock_clocks(self, lowest_mhz: int, highest_mhz: int) -> None: ...

    def unlock_clocks(self) -> None: ...


class NvmlGpu(NvmlSensor):
    def power_limit_w(self) -> float:
        with _trying("read the power limit"):
            return float(pynvml.nvmlDeviceGetPowerManagementLimit(self._handle)) / 1000

    def lowest_power_limit_w(self) -> float:
        with _trying("read the range of power limits"):
            lowest, _ = pynvml.nvmlDeviceGetPowerManagementLimitConstraints(self._handle)
        return float(lowest) / 1000

    def set_power_limit_w(self, watts: float) -> None:
        with _trying("set the power limit"):
            pynvml.nvmlDeviceSetPowerManagementLimit(self._handle, round(watts * 1000))

    def clocks_mhz(self) -> list[int]:
        with _trying("list the clocks"):
            memory = max(pynvml.nvmlDeviceGetSupportedMemoryClocks(self._handle))
            return sorted(pynvml.nvmlDeviceGetSupportedGraphicsClocks(self._handle, memory))[::-1]

    def clocks_are_held(self) -> bool:
        """NVML cannot read a lock. It does give its reasons for a clock that is below the top."""
        handle, kind = self._handle, pynvml.NVML_CLOCK_GRAPHICS
        with suppress(pynvml.NVMLError):  # newer drivers have no application clocks
            default = pynvml.nvmlDeviceGetDefaultApplicationsClock(handle, kind)
            if pynvml.nvmlDeviceGetApplicationsClock(handle, kind) < default:
                return True
        with _trying("read what holds the clocks"):
            reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        return bool(reasons & pynvml.nvmlClocksEventReasonApplicationsClocksSetting)

    def lock_clocks(self, lowest_mhz: int, highest_mhz: int) -> None:
        with _trying("lock the clocks"):
            pynvml.nvmlDeviceSetGpuLockedClocks(self._handle, lowest_mhz, highest_mhz)

    def unlock_clocks(self) -> None:
        with _trying("unlock the clocks"):
            pynvml.nvmlDeviceResetGpuLockedClocks(self._handle)


def open_gpu(device: torch.device) -> Sensor:
    return NvmlGpu(uuid_of(device))


@contextmanager
def _trying(what: str) -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        message = f"NVML cannot {what}: {error}"
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            message += " (that takes root, and SYS_ADMIN in a container)"
        raise (RefusedError if error.value in _REFUSALS else ControlError)(message) from None
