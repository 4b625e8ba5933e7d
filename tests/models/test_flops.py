import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megaplug.models.flops import training_flops
from megaplug.training.callbacks.speed import peak_flops
from tests import k2, tiny


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_flops_are_those_that_pytorch_counts(kind):
    model, ids = tiny.model(kind), tiny.tokens(1, 16)
    model.set_attn_implementation("eager")
    model.config._experts_implementation = "eager"
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    # Eager attention computes the masked half too, as if a document were twice as long.
    assert 16 * training_flops(model, 32) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_only_the_chosen_value_experts_count():
    fewer, more = (
        training_flops(tiny.model("k2_horizon", **k2.MOVA | {"mova_num_experts_per_tok": k}), 0)
        for k in (1, 3)
    )
    assert more - fewer == 6 * 3 * 2 * 64 * 32


def test_a_frozen_weight_costs_two_thirds():
    with torch.device("meta"):
        model = tiny.model()
    assert training_flops(model, 0) == 1.5 * training_flops(model.requires_grad_(False), 0)


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpus_peak_is_found_by_whole_words(name, peak):
    assert peak_flops(name) == peak
