import types

import pynvml
import pytest
import torch

from megaplug.energy.telemetry import NvmlSensor, open_sensor
from megaplug.errors import TelemetryError


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    """Two mock GPUs, in NVML's own units."""
    milliwatts = {"GPU-a": 100_000, "GPU-b": 612_500}
    calls = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetPowerUsage": milliwatts.get,
        "nvmlDeviceGetUtilizationRates": lambda _: types.SimpleNamespace(gpu=97),
        "nvmlDeviceGetTemperature": lambda *_: 61,
        "nvmlDeviceGetTotalEnergyConsumption": lambda _: 5_000_250,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    return monkeypatch


def test_the_device_is_found_by_uuid_and_read_in_watts_and_joules(nvml):
    nvml.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="b"))
    reading = open_sensor(torch.device("cuda", 0)).read()
    assert (reading.power_w, reading.util_pct, reading.temp_c) == (612.5, 97, 61)
    assert reading.energy_j == 5000.25


def test_an_unsupported_figure_is_missing_not_zero(nvml):
    nvml.setattr(pynvml, "nvmlDeviceGetUtilizationRates", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert NvmlSensor("GPU-a").read().util_pct is None


@pytest.mark.parametrize(
    ("call", "code"),
    [("nvmlInit", 9), ("nvmlInit", 12), ("nvmlDeviceGetTotalEnergyConsumption", 15)],
)
def test_nvml_errors_become_ours(nvml, call, code):
    nvml.setattr(pynvml, call, failing(code))
    with pytest.raises(TelemetryError, match="NVML cannot"):
        NvmlSensor("GPU-a").read()


@pytest.mark.gpu
def test_a_real_gpu_gives_plausible_readings():
    sensor = open_sensor(torch.device("cuda", 0))
    reading = sensor.read()
    sensor.close()
    assert 5 < reading.power_w < 2000
    assert 5 < reading.temp_c < 110
