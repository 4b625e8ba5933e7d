"""The sampler's acceptance check, and proof that it tells a wrong sampler from a right one."""

import pytest
import torch

from megaplug import sample

TEMPERATURE, MIN_P, EPS = 0.8, 0.05, 1e-6


class Problem:
    def __init__(self, batch, width, vocab, device):
        self.x = torch.randn(batch, width, device=device).bfloat16()
        self.weight = (torch.randn(vocab, width, device=device) / width**0.5).bfloat16()
        self.gain = torch.empty(width, device=device).uniform_(0.8, 1.2).bfloat16()
        self.u = torch.rand(batch, device=device)
        normed = torch.nn.functional.rms_norm(self.x.float(), (width,), self.gain.float(), EPS)
        z = normed @ self.weight.float().T / TEMPERATURE
        self.e = (z - z.amax(-1, keepdim=True)).exp()
        self.kept = self.e * (self.e >= MIN_P)
        log_kept = (self.kept.sum(-1) / self.e.sum(-1)).log()
        self.aux = torch.stack([z.amax(-1), z.logsumexp(-1), log_kept], 1)

    def sample(self):
        return sample(
            self.x, self.u, self.weight, self.gain, eps=EPS, temperature=TEMPERATURE, min_p=MIN_P
        )

    def measure(self, tokens, aux):
        drawn = self.e.gather(1, tokens[:, None])[:, 0]
        p = self.kept / self.kept.sum(-1, keepdim=True)
        surprise = -p.clamp(min=1e-30).log()
        entropy = (p * surprise).sum(-1)
        varentropy = (p * (surprise - entropy[:, None]).square()).sum(-1)
        gap = -(drawn / self.kept.sum(-1)).log().mean() - entropy.mean()
        return {
            "aux error": float((aux - self.aux).norm() / self.aux.norm()),
            "filtered share": float((drawn < MIN_P / 2).float().mean()),
            "standard errors": float(gap.abs() / (varentropy.sum().sqrt() / len(tokens))),
        }

    def failures(self, tokens, aux):
        limits = {"aux error": 1e-2, "filtered share": 1e-3, "standard errors": 8}
        measured = self.measure(tokens, aux)
        print(measured)
        return [name for name, limit in limits.items() if not measured[name] <= limit]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((1024, 64, 8000, "cpu"), id="small"),
        pytest.param((1024, 2048, 128_256, "cuda"), id="full", marks=pytest.mark.gpu),
    ],
)
def problem(request):
    torch.manual_seed(0)
    return Problem(*request.param)


def test_the_sampler_passes(problem):
    assert problem.failures(*problem.sample()) == []


def test_the_same_uniforms_give_the_same_tokens(problem):
    assert torch.equal(problem.sample()[0], problem.sample()[0])


def test_argmax_fails(problem):
    assert "standard errors" in problem.failures(problem.e.argmax(-1), problem.aux)


def test_a_uniform_draw_over_the_kept_tokens_fails(problem):
    tokens = torch.multinomial((problem.kept > 0).float(), 1)[:, 0]
    assert "standard errors" in problem.failures(tokens, problem.aux)


def test_unfiltered_sampling_fails(problem):
    assert "filtered share" in problem.failures(torch.multinomial(problem.e, 1)[:, 0], problem.aux)


@pytest.mark.gpu
def test_the_logits_are_never_stored():
    problem = Problem(1024, 2048, 128_256, "cuda")
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    problem.sample()
    scratch = torch.cuda.max_memory_allocated() - held
    print(f"scratch: {scratch / 1e6:.0f} MB")
    assert scratch <= 140e6  # bf16 logits would take 263 MB
