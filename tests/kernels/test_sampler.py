import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaplug import sample
from megaplug.kernels.sampler import reference

LAST_U = 1 - 2**-24


@pytest.fixture
def launch(device):
    from megaplug.kernels.sampler_triton import launch

    return launch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def from_logits(request):
    """`sample` on given logits: they are the states, and the head is the identity."""

    def run(logits, u, dtype=torch.float32, **settings):
        x = torch.tensor(logits, dtype=dtype, device=request.param)
        head = torch.eye(x.shape[1], dtype=dtype, device=x.device)
        tokens, aux = sample(x, x.new_tensor(u, dtype=torch.float32), head, None, eps=0, **settings)
        return tokens.tolist(), aux.cpu()

    return run


def assert_drawn_by_inverse_cdf(tokens, z, u, min_p, slack=1e-4):
    """In float64, each token is kept and its stretch of the CDF holds u, up to rounding."""
    e = (z - z.amax(-1, keepdim=True)).exp()
    assert (e.gather(1, tokens[:, None]) >= min_p * (1 - 1e-4)).all()
    kept = e * (e >= min_p)
    upper = (kept.cumsum(-1) / kept.sum(-1, keepdim=True)).gather(1, tokens[:, None])[:, 0]
    lower = upper - (kept / kept.sum(-1, keepdim=True)).gather(1, tokens[:, None])[:, 0]
    assert ((lower - slack <= u) & (u <= upper + slack)).all()


@given(
    seed=st.integers(0, 10**6),
    groups=st.sampled_from([1, 2, 4]),
    temperature=st.floats(0.1, 3),
    min_p=st.sampled_from([0, 0.02, 0.3, 1]),
)
def test_sample_follows_the_definition(seed, groups, temperature, min_p):
    torch.manual_seed(seed)
    x, u, weight, gain = torch.randn(5, 16), torch.rand(5), torch.randn(60, 16), torch.rand(16)
    settings = {"temperature": temperature, "min_p": min_p, "norm_groups": groups}
    tokens, aux = sample(x, u, weight, gain, eps=1e-2, vocab_size=50, **settings)

    slices = [s / (s.square().mean(-1, True) + 1e-2).sqrt() for s in x.double().chunk(groups, -1)]
    z = (torch.cat(slices, -1) * gain) @ weight[:50].double().T / temperature
    kept = z.softmax(-1) * ((z - z.amax(-1, True)).exp() >= min_p)
    expected = torch.stack([z.amax(-1), z.logsumexp(-1), kept.sum(-1).log()], 1)
    torch.testing.assert_close(aux, expected.float(), atol=1e-4, rtol=1e-4)
    assert tokens.dtype == torch.int64
    assert_drawn_by_inverse_cdf(tokens, z, u, min_p)


@pytest.mark.parametrize(
    ("batch", "width", "vocab", "min_p"),
    [
        (1, 64, 128, 0.05),
        (5, 72, 300, 0),
        (19, 40, 1001, 0.2),
        (3, 130, 700, 1),
        (131, 16, 260, 0.1),
    ],
)
def test_kernel_matches_reference(launch, device, dtype, batch, width, vocab, min_p):
    x = torch.randn(batch, width).to(device, dtype)
    weight = (2 * torch.randn(vocab, width) / width**0.5).to(device, dtype)
    u = torch.rand(batch).to(device)

    tokens, aux = launch(x, weight, u, 0.8, min_p)

    torch.testing.assert_close(aux, reference(x, weight, u, 0.8, min_p)[1], atol=1e-4, rtol=1e-4)
    assert_drawn_by_inverse_cdf(tokens, x.double() @ weight.double().T / 0.8, u, min_p)


@pytest.mark.parametrize(
    ("width", "vocab", "min_p", "has_norm"),
    [(64, 128, 0.05, False), (600, 300, 0, True), (24, 4101, 0.2, True), (130, 7, 1, False)],
)
def test_one_row_kernel_matches_reference(device, dtype, width, vocab, min_p, has_norm):
    from megaplug.kernels.sampler_row_triton import launch

    x, gain = torch.randn(1, 2 * width).to(device, dtype)[:, ::2], torch.rand(width).to(device)
    weight = (2 * torch.randn(vocab, width) / width**0.5).to(device, dtype)
    norm = (gain if has_norm else None, 1e-2, 1)
    normed = torch.rms_norm(x.float(), [width], gain, 1e-2).to(dtype) if has_norm else x
    for u in torch.tensor([[0], [0.6], [LAST_U]], device=device):
        token, aux = launch(x, weight, u, 0.8, min_p, norm)
        expected = reference(normed, weight, u, 0.8, min_p)[1]
        torch.testing.assert_close(aux, expected, atol=2e-3, rtol=0)
        z = normed.double() @ weight.double().T / 0.8
        assert_drawn_by_inverse_cdf(token, z, u, min_p, slack=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_row_kernel_flags_nan(device):
    from megaplug.kernels.sampler_row_triton import launch

    x, weight = torch.randn(1, 16, device=device), torch.randn(300, 16, device=device)
    weight[200, 4] = math.nan
    token, aux = launch(x, weight, x.new_full((1,), 0.5), 1, 0.05)
    assert token.item() == 0
    assert aux.isnan().all()


@pytest.mark.parametrize("min_p", [1e-4, 0.05])
def test_a_full_pool_changes_no_bit(launch, device, dtype, monkeypatch, min_p):
    from megaplug.kernels import sampler_triton

    # From flat rows, which overflow a small pool, to peaked ones, which do not.
    x = (torch.randn(70, 32) * torch.logspace(-1, 1.5, 70)[:, None]).to(device, dtype)
    weight, u = (torch.randn(900, 32) / 6).to(device, dtype), torch.rand(70).to(device)
    roomy = launch(x, weight, u, 1.0, min_p)
    monkeypatch.setattr(sampler_triton, "SMALLEST_POOL", 1)

    tokens, aux = launch(x, weight, u, 1.0, min_p)

    kept = ((z := x.double() @ weight.double().T) - z.amax(-1, True)).exp() >= min_p
    assert kept.sum(-1).min() < 20 < 900 // sampler_triton.POOL_SHARE < kept.sum(-1).max()
    assert torch.equal(tokens, roomy[0])
    assert torch.equal(aux, roomy[1])
    assert_drawn_by_inverse_cdf(tokens, z, u, min_p)


def test_kernel_normalises_groups_of_strided_states(launch, device, dtype):
    x = torch.randn(3, 2, 48).to(device, dtype)[:, 1]
    weight, u = torch.randn(200, 48).to(device, dtype) / 4, torch.rand(3).to(device)
    norm = (torch.rand(48).to(device, dtype) + 0.5, 1e-2, 3)
    ours, expected = (run(x, weight, u, 0.7, 0.1, norm) for run in (launch, reference))
    torch.testing.assert_close(ours, expected, atol=1e-2, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [1, 4], ids=["flat", "peaked"])
@pytest.mark.parametrize("batch", [1, 64, 300])
def test_a_graph_of_the_full_size_sampler_is_exact_and_repeats(batch, spread):
    weight = (torch.randn(128_300, 2048, device="cuda") * spread / 2048**0.5).bfloat16()
    x, u = torch.zeros(batch, 2048, device="cuda").bfloat16(), torch.rand(batch, device="cuda")
    for min_p in (0, 0.005, 0.05, 1):
        settings = {"eps": 0, "temperature": 0.8, "min_p": min_p, "vocab_size": 128_257}
        sample(x, u, weight, None, **settings)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens, _ = sample(x, u, weight, None, **settings)
        x.normal_()
        draws = [(graph.replay(), tokens.clone())[1] for _ in range(5)]
        assert all(torch.equal(draw, draws[0]) for draw in draws)
        z = x.double() @ weight[:128_257].double().T / 0.8
        assert_drawn_by_inverse_cdf(tokens, z, u, min_p, slack=3e-3)


def test_kernel_gives_the_first_and_last_kept_token_at_the_ends(launch, device):
    weight = torch.full((400, 16), -9.0, device=device)
    weight[[130, 131, 270]] = 0
    u = torch.tensor([0, LAST_U], device=device)
    assert launch(torch.ones(2, 16, device=device), weight, u, 1, 0.05)[0].tolist() == [130, 270]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernel_confines_nan_to_its_row(launch, device):
    x, weight = torch.randn(3, 16, device=device), torch.randn(300, 16, device=device)
    u = torch.rand(3, device=device)
    clean_tokens, clean_aux = launch(x, weight, u, 1, 0.05)
    x[1, 4] = math.nan

    tokens, aux = launch(x, weight, u, 1, 0.05)

    assert 0 <= tokens[1] < 300
    assert aux[1].isnan().all()
    assert torch.equal(tokens[::2], clean_tokens[::2])
    assert torch.equal(aux[::2], clean_aux[::2])


def test_filtered_ends_are_never_drawn(from_logits):
    tokens, _ = from_logits([[-9, 0, 0, -9]] * 2, [0, LAST_U], temperature=1, min_p=0.05)
    assert tokens == [1, 2]


def test_temperature_acts_before_the_filter(from_logits):
    assert from_logits([[0, -4]], [LAST_U], temperature=2, min_p=0.05)[0] == [1]


@pytest.mark.parametrize("temperature", [0, 1e-12, 1e-4])
def test_low_temperature_is_greedy(from_logits, temperature):
    tokens, aux = from_logits(
        [[3, 11], [11, 3]], [0, LAST_U], torch.float16, temperature=temperature, min_p=0
    )
    assert tokens == [1, 0]
    assert aux.isfinite().all()


def test_a_nan_row_is_flagged(from_logits):
    tokens, aux = from_logits([[0, 9], [math.nan, 0]], [0.5, 0.5], temperature=1, min_p=0.1)
    assert tokens == [1, 0]
    assert aux.isnan().tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize(
    "wrong",
    [{"temperature": -1}, {"min_p": 1.5}, {"norm_groups": 3}, {"vocab_size": 11}],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_setting_is_named(wrong):
    settings = {"eps": 1e-6, "temperature": 1, "min_p": 0.1, **wrong}
    with pytest.raises(ValueError, match=next(iter(wrong))):
        sample(torch.ones(1, 8), torch.zeros(1), torch.ones(10, 8), torch.ones(8), **settings)
