import hydra
import pytest

from megaplug.cli import composed, hydra_app
from megaplug.errors import ConfigError


def job_of(*overrides):
    hydra_app.register()
    with hydra.initialize_config_dir(str(hydra_app.CONF), version_base="1.3"):
        return composed.to_job(hydra.compose("config", ["model=smollm2_135m", *overrides]))


@pytest.mark.parametrize(
    ("steps", "warmup"), [(1, 0), (20, 8), (999, 399), (1000, 1000), (5000, 1000)]
)
def test_a_run_with_no_experiment_reaches_its_budget(steps, warmup):
    gateskip = job_of(f"train.steps={steps}").gateskip
    assert (gateskip.budget_warmup_steps, gateskip.budget_after(steps)) == (warmup, 0.8)


def test_a_given_warmup_and_that_of_a_run_without_gates_are_left_alone():
    assert (
        job_of("train.steps=20", "gateskip.budget_warmup_steps=3").gateskip.budget_warmup_steps == 3
    )
    assert job_of("train.steps=20", "gateskip.enabled=false").gateskip.budget_warmup_steps == 1000


def test_a_wrong_number_of_steps_is_reported_under_its_own_key():
    with pytest.raises(ConfigError, match=r"train\.steps cannot be 'many'"):
        job_of("train.steps=many")
