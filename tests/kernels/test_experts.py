"""The fused experts, against a loop over the experts in float64."""

import pytest
import torch
import torch.nn.functional as F

from megaplug.models.experts import fused
from megaplug.models.fast import backends
from tests import k2, tiny

COUNT, TOP_K = 5, 2


def routing(tokens, kind, device):
    scores = torch.rand(tokens, COUNT)
    if kind == "lopsided":  # the first and last experts get nothing, and one gets every token
        scores[:, [0, -1]], scores[:, 2] = -1, 2
    weights, chosen = scores.topk(TOP_K)
    return weights.to(device).requires_grad_(), chosen.to(device)


def leaf(*shape, dtype, device, scale=None):
    values = torch.randn(shape) * (scale or shape[-1] ** -0.5)
    return values.to(device, dtype).requires_grad_()


def by_loop(tokens, weights, chosen, expert):
    shares = [(weights * (chosen == number)).sum(1, keepdim=True) for number in range(COUNT)]
    return sum(share * expert(tokens, number) for number, share in enumerate(shares))


def assert_same(run, reference, leaves, dtype):
    exact = [one.detach().double().requires_grad_(one.requires_grad) for one in leaves]
    found, expected = run(*leaves), reference(*exact)
    direction = torch.randn_like(found)
    found.backward(direction)
    expected.backward(direction.double())
    pairs = [(found, expected), *((a.grad, b.grad) for a, b in zip(leaves, exact, strict=True))]
    for mine, theirs in pairs:
        assert (mine is None) == (theirs is None)
        if theirs is not None:
            assert (mine - theirs).norm() < (
                1e-5 if dtype == torch.float32 else 1e-2
            ) * theirs.norm()


@pytest.mark.parametrize(
    ("tokens", "width", "size", "stacks", "kind"),
    [(150, 80, 144, 1, "lopsided"), (128, 272, 48, 2, "lopsided"), (70, 128, 256, 2, "even")],
)
def test_swiglu_experts_and_their_gradients(device, dtype, tokens, width, size, stacks, kind):
    on = {"dtype": dtype, "device": device}
    weights, chosen = routing(tokens, kind, device)
    ups = [leaf(COUNT, 2 * size // stacks, width, **on) for _ in range(stacks)]
    down = leaf(COUNT, width, size, **on).requires_grad_(kind != "even")

    def reference(tokens, weights, down, *ups):
        def expert(x, number):
            gate, up = F.linear(x, torch.cat(ups, 1)[number]).chunk(2, 1)
            return F.linear(F.silu(gate) * up, down[number])

        return by_loop(tokens, weights, chosen, expert)

    leaves = leaf(tokens, width, **on, scale=1), weights, down, *ups
    assert_same(
        lambda x, w, *rest: fused.swiglu_experts(x, w, chosen, *rest), reference, leaves, dtype
    )


@pytest.mark.parametrize("kind", ["even", "lopsided"])
def test_value_experts_and_their_gradients(device, dtype, kind):
    on = {"dtype": dtype, "device": device}
    weights, chosen = routing(140, kind, device)

    def run(tokens, weights, stack):
        def finish(rows, row_weights):
            return F.silu(rows) * row_weights.to(dtype)

        return fused.linear_experts(tokens, weights, chosen, stack, finish)

    def reference(tokens, weights, stack):
        return by_loop(tokens, weights, chosen, lambda x, at: F.silu(F.linear(x, stack[at])))

    leaves = leaf(140, 96, **on, scale=1), weights, leaf(COUNT, 48, 96, **on)
    assert_same(run, reference, leaves, dtype)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "k2"])
def test_a_model_gives_the_same_loss_and_gradients_with_them(device, family, compiled, monkeypatch):
    model = (k2.model() if family == "k2" else tiny.model(family)).to(device).train()
    ids, used = tiny.tokens(2, 24).to(device), set()

    def gradients(fuses):
        monkeypatch.setattr(fused, "applies", lambda *_: fuses)
        torch.compiler.reset()
        backend = "inductor" if device == "cuda" else "aot_eager"
        run = torch.compile(model, backend=backend) if fuses and compiled else model
        with backends.using(model, None), torch.profiler.profile() as profile:
            loss = run(ids, labels=ids, use_cache=False).loss
        used.update(event.name for event in profile.events())
        return loss, torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])

    expected = gradients(fuses=False)
    assert "megaplug::expert_swiglu" not in used
    torch.testing.assert_close(gradients(fuses=True), expected, atol=1e-5, rtol=1e-3)
    assert "megaplug::expert_swiglu" in used
