"""Rounding by curvature. The oracles are the cost that it minimizes, and the model's own logits."""

import functools

import pytest
import torch

from megaplug.data.batches import micro_batches
from megaplug.export.channel_scaling import scale_channels
from megaplug.quantization import curvature
from megaplug.quantization.curvature import Curvature
from megaplug.quantization.feedback import round_with_feedback
from megaplug.quantization.grids import GRIDS
from megaplug.quantization.importance import measure_importance
from megaplug.quantization.packing import pack, quantize
from tests import k2, tiny
from tests.export import families
from tests.quantization.test_packing import read, weights

CPU, PLENTY = torch.device("cpu"), 10**9


def correlated(size, seed):
    """A few directions hold most of it, and the channels differ in size."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    samples = (draw(2, 2048, 6) @ draw(2, 6, size) + draw(2, 2048, size)) * draw(2, 1, size).exp()
    return samples.mT @ samples


def rounded(weight, grid, inputs, outputs):
    """Through the file's bytes, which must hold the scales in their proper places."""
    scales, positions = round_with_feedback(weight, grid, Curvature(inputs, outputs, PLENTY))
    return read(pack(grid, scales, grid.nearest(positions)), grid.name)


@pytest.mark.parametrize("name", GRIDS)
def test_each_side_of_the_curvature_lowers_the_cost(name):
    grid, weight = GRIDS[name], weights(shape=(2, 96, 512))
    inputs, outputs = correlated(512, 0), correlated(96, 1)

    def cost(values):
        errors = values - weight
        return ((outputs @ errors @ inputs) * errors).sum((1, 2))

    def diagonal(moments):
        return moments.diagonal(dim1=1, dim2=2).diag_embed()

    neither = cost(rounded(weight, grid, diagonal(inputs), diagonal(outputs)))
    columns = cost(rounded(weight, grid, inputs, diagonal(outputs)))
    both = cost(rounded(weight, grid, inputs, outputs))
    assert (columns < 0.6 * neither).all()
    assert (both < 0.7 * columns).all()
    assert (cost(rounded(weight, grid, inputs, None)) < 0.6 * neither).all()  # as for the head


@pytest.mark.parametrize("name", ["IQ4_NL", "Q3_K", "Q4_K"])
def test_a_matrix_that_no_token_reached_is_rounded_to_the_nearest_levels(name):
    grid, weight = GRIDS[name], weights(shape=(1, 5, 512))
    weight[0, 2] = 0
    nearest = read(quantize(weight, grid), name)
    found = rounded(weight, grid, torch.zeros(1, 512, 512), torch.zeros(1, 5, 5))
    assert float(found.dist(weight)) == pytest.approx(float(nearest.dist(weight)), rel=0.01)


def test_one_token_of_huge_activations_does_not_wreck_the_weights():
    inputs, gradients = torch.randn(2, 1024, 512, generator=torch.Generator().manual_seed(0))
    inputs[0] *= 1e4
    inputs[0, :4] = 1e7
    moments = [torch.zeros(512, 512), torch.zeros(8, 8)]
    curvature._add_tokens(moments, inputs, gradients[:, :8])
    weight = weights(shape=(1, 8, 512))
    found = rounded(weight, GRIDS["Q4_0"], *(moment[None] for moment in moments))
    assert (found - weight).norm() < 0.2 * weight.norm()


@pytest.mark.parametrize("family", ["llama 3.2", "gpt-2"])
def test_padding_adds_no_curvature_and_frozen_layers_have_theirs(family):
    model, rows = families.model(family).eval(), tiny.tokens(2, 20).int().numpy()
    layers = curvature.measurable_layers(model)

    def measured(sequences):
        return curvature.measure_curvature(model, layers, micro_batches(sequences, 3, CPU), CPU)

    whole = measured([*rows])
    assert all(weight.grad is None for weight in model.parameters())
    model.requires_grad_(False)
    for name, padded in measured([*rows, rows[0][:1]]).items():
        assert padded.inputs.trace() > 0
        torch.testing.assert_close(padded.inputs, whole[name].inputs, atol=1e-4, rtol=1e-3)
        assert (padded.outputs is None) == (layers[name] is model.get_output_embeddings())
        torch.testing.assert_close(padded.outputs, whole[name].outputs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", [*families.FAMILIES, "k2"])
def test_scaling_the_channels_changes_the_weights_and_not_the_logits(family):
    model = (k2.model() if family == "k2" else families.model(family)).eval()
    ids = tiny.tokens(2, 20)
    importance = measure_importance(model, micro_batches([*ids.int().numpy()], 2, CPU))
    before = model(ids).logits
    was = {name: weight.clone() for name, weight in model.named_parameters()}
    scale_channels(model, importance)
    changed = [name for name, weight in model.named_parameters() if not weight.equal(was[name])]
    assert bool(changed) == (family != "gpt-2")
    torch.testing.assert_close(model(ids).logits, before, atol=1e-4, rtol=1e-4)
