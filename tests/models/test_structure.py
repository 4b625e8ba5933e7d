import pytest

from megaplug.models.structure import find_branches
from tests import k2, tiny


@pytest.mark.parametrize(
    ("kind", "mlp_weights"),
    [
        ("llama", 3 * 64 * 96),
        ("gpt2", 2 * 64 * 256),
        ("gpt_neox", 2 * 64 * 96),
        ("mixtral", 4 * 64 + 2 * 3 * 64 * 96),
        ("qwen3_moe", 4 * 64 + 2 * 3 * 64 * 32),
    ],
)
def test_skippable_flops_leave_out_keys_values_and_idle_experts(kind, mlp_weights):
    branches = find_branches(tiny.model(kind))
    assert [branch.name for branch in branches[:3]] == ["0.attention", "0.mlp", "1.attention"]
    assert [branch.flops for branch in branches] == [2 * 2 * 64 * 64, 2 * mlp_weights] * 3


def test_value_experts_are_not_skippable_and_shared_experts_are():
    attention, mlp = find_branches(k2.model())[-2:]
    assert attention.flops == 2 * 3 * 64 * 128  # query, gate and output
    assert mlp.flops == 2 * (12 * 64 + (2 + 1) * 3 * 64 * 32)
