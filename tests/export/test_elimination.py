import itertools

import pytest
import torch

from megaplug.export import elimination
from megaplug.export.elimination import cuts_of


@pytest.fixture(autouse=True)
def undamped(monkeypatch):
    monkeypatch.setattr(elimination, "LEAST_DAMPING", 0)
    monkeypatch.setattr(elimination, "DAMPING_TOKENS", 0)


@pytest.mark.parametrize(("channels", "seed"), [(1, 0), (1, 1), (3, 2)])
def test_each_cut_is_the_least_squares_fit_and_the_first_is_the_best(channels, seed):
    torch.manual_seed(seed)
    inputs = (torch.randn(500, 12) @ torch.randn(12, 12)).double()
    weight, units = torch.randn(5, 12), 12 // channels
    wanted = inputs @ weight.double().T

    def fit(kept):
        left = inputs.view(500, units, channels)[:, list(kept)].flatten(1)
        solution = left.pinverse() @ wanted
        return solution.T.float(), (left @ solution - wanted).square().sum(1).mean().item()

    cuts = list(cuts_of(weight, inputs.T @ inputs / 500, 500, channels, [units, units - 1, 2, 0]))
    for cut in cuts:
        refitted, error = fit(cut.kept.tolist())
        torch.testing.assert_close(cut.weight, refitted, atol=1e-3, rtol=1e-3)
        assert cut.error == pytest.approx(error, rel=1e-4, abs=1e-6)
    best = min(fit(kept)[1] for kept in itertools.combinations(range(units), units - 1))
    assert cuts[1].error == pytest.approx(best, rel=1e-4)
