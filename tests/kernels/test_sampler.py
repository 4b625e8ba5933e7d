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


def assert_drawn_by_inverse_cdf(tokens, z, u, min_p):
    """In float64, each token is kept and its stretch of the CDF holds u, up to rounding."""
    e = (z - z.amax(-1, keepdim=True)).exp()
    assert (e.gather(1, tokens[:, None]) >= min_p * (1 - 1e-4)).all()
    kept = e * (e >= min_p)
    upper = (kept.cumsum(-1) / kept.sum(-1, keepdim=True)).gather(1, tokens[:, None])[:, 0]
    lower = upper - (kept / kept.sum(-1, keepdim=True)).gather(1, tokens[:, None])[:, 0]
    assert ((lower - 1e-4 <= u) & (u <= upper + 1e-4)).all()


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
    assert aux[1, 1].isnan()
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
