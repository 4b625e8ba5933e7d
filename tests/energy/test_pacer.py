"""The GPU here is simulated: 120 W idle, 700 W at work, read as a one-second average."""

import pytest

from megaplug import ThrottleConfig
from megaplug.energy.pacer import Pacer

WORK_S = 0.2


def simulate(pacer, steps, temp_c=60):
    powers, average_w = [], 700.0
    for _ in range(steps):
        ratio = min(1, pacer.cfg.power_limit_w / average_w)
        pause_s = pacer.pause_s(WORK_S, ratio, average_w, temp_c)
        step_w = (700 * WORK_S + 120 * pause_s) / (WORK_S + pause_s)
        average_w += (step_w - average_w) * min(1, WORK_S + pause_s)
        powers.append(average_w)
    return powers


def test_under_the_limit_there_is_no_pause():
    pacer = Pacer(ThrottleConfig(power_limit_w=701))
    assert simulate(pacer, 610) == [700] * 610
    assert pacer.report() == {"slo_windows": 3, "slo_breaks": 0, "limit_windows": 0}


def test_feedback_settles_at_the_limit_which_outranks_the_slo():
    pacer = Pacer(ThrottleConfig(power_limit_w=550))
    settled = simulate(pacer, 400)[100:]
    assert 530 < min(settled) <= max(settled) < 560
    assert pacer.report() == {"slo_windows": 2, "slo_breaks": 0, "limit_windows": 2}


@pytest.mark.parametrize(("target", "pauses"), [(0.7, False), (0.5, True)])
def test_no_speed_is_given_up_below_the_energy_target(target, pauses):
    pacer = Pacer(ThrottleConfig(energy_target_pct=target))
    assert (pacer.pause_s(WORK_S, 0.8, 0.6 * 700, 60) > 0) == pauses


def test_heat_slows_at_once_whatever_the_power():
    assert Pacer(ThrottleConfig()).pause_s(0.7, 0.7, 200, 90) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("settings", "breaks"),
    [
        ({}, 0),
        ({"slo_break_max_pct": 50}, 1),
        ({"slo_break_max_pct": 50, "max_slowdown_pct": 40}, 0),
    ],
)
def test_recovery_breaks_the_slo_only_as_often_as_allowed(settings, breaks):
    pacer = Pacer(ThrottleConfig(**settings))
    while pacer.pause_s(1, 0.5, 900, 60) < 1:
        pass
    pacer.report()  # the next window starts at half pace, with no limit near
    for _ in range(40):
        pacer.pause_s(1, 1, 400, 60)
    assert pacer.report()["slo_breaks"] == breaks
