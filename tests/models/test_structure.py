import pytest

from megaplug.models.structure import find_branches
from tests import tiny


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
