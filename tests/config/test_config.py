import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaplug import GateSkipConfig, LossArguments, ModelArguments
from megaplug.config import JobConfig
from megaplug.errors import ConfigError


def nested(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def leaves(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


DEFAULTS = dict(leaves(dataclasses.asdict(JobConfig())))


@pytest.mark.parametrize(
    ("key", "value", "allowed"),
    [
        ("model.loss_cfg.loss_type", "square_loss", "one of raw, default, token_loss"),
        ("model.attn_implementation", "flash", "one of eager, sdpa"),
        ("model.chunkloss_plan.chunk_size", 0, "a whole number, at least 1"),
        ("model.freeze", [1], "a list of texts"),
        ("model.loss_cfg", "raw", "a mapping of loss_type"),
        ("gateskip.budget_end", 1.5, "a number, at least 0 and at most 1"),
        ("gateskip.enabled", "maybe", "true or false"),
        ("train.steps", 2.5, "a whole number"),
        ("train.steps", True, "a whole number"),
        ("train.batch_size", None, "a whole number"),
        ("optim.lr", float("nan"), "a number"),
        ("parallel.nproc", 0, "a whole number, at least 1, or null"),
    ],
)
def test_a_wrong_value_names_its_key_and_what_is_allowed(key, value, allowed):
    with pytest.raises(ConfigError) as caught:
        JobConfig.from_mapping(nested(key, value))
    assert str(caught.value).startswith(f"{key} cannot be")
    assert f"Allowed: {allowed}" in str(caught.value)


@given(
    key=st.sampled_from(sorted(DEFAULTS)),
    value=st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5)),
)
def test_any_value_is_taken_or_refused_by_name(key, value):
    try:
        JobConfig.from_mapping(nested(key, value))
        message = key
    except ConfigError as error:
        message = str(error)
    assert message.startswith(key)


@pytest.mark.parametrize(
    ("key", "nearest"), [("train.stpes", "steps"), ("model.loss_cfg.type", "loss_type")]
)
def test_an_unknown_key_names_the_nearest(key, nearest):
    with pytest.raises(ConfigError, match=f"{key} is not a known key. The nearest is {nearest};"):
        JobConfig.from_mapping(nested(key, 1))


def test_a_mindspeed_model_block_loads_as_it_is():
    block = {
        "model_name_or_path": "./ckpt/Qwen3-8B/",
        "freeze": ["model.visual"],
        "loss_cfg": {"loss_type": None},
        "use_triton_gdn": True,
    }
    assert ModelArguments.from_mapping(block) == ModelArguments(
        "./ckpt/Qwen3-8B/",
        model_id="Qwen3-8B",
        freeze=["model.visual"],
        loss_cfg=LossArguments("raw"),
        extra={"use_triton_gdn": True},
    )


@pytest.mark.parametrize(
    ("settings", "steps", "budget"),
    [
        ({}, 0, 1.0),
        ({}, 250, 0.95),
        ({}, 5000, 0.8),
        ({"budget_warmup_steps": 0}, 0, 0.8),
        ({"budget_warmup_steps": -3}, 0, 0.8),
        ({"budget_end": 0}, 999, 0.01),
    ],
)
def test_budget_schedule(settings, steps, budget):
    assert GateSkipConfig(**settings).budget_after(steps) == pytest.approx(budget)
