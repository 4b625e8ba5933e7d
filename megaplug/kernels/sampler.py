"""From hidden states to sampled tokens: final norm, head, temperature, min-p and the draw."""

import math

import torch
from torch import Tensor

from megaplug.kernels.support import has_kernels

GREEDY_BELOW = 1e-5


@torch.no_grad()
def sample(
    x: Tensor,
    u: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None,
    *,
    eps: float,
    temperature: float,
    min_p: float,
    norm_groups: int = 1,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws one token a row. On a GPU the logits are never stored, unless there is only one row.

    With z = head(RMSNorm(x)) / temperature and e = exp(z - max z), tokens with e >= min_p are kept,
    so temperature acts before the filter. The token is the first kept one, in vocabulary order,
    whose cumulative kept mass exceeds u times the total.

    Args:
        x: (batch, hidden) states before the final norm.
        u: (batch,) uniforms in [0, 1).
        weight: (vocab, hidden) head. Rows from `vocab_size` on are padding, and never drawn.
        norm_weight: (hidden,), or None if `x` is already normalised.
        temperature: below 1e-5 means greedy, and `aux` then describes the unscaled logits.
        norm_groups: contiguous slices of `x` that are normalised apart.

    Returns:
        Tokens (batch,) int64, and aux (batch, 3) fp32: max z, the log-sum-exp of z, and
        log(kept mass / total mass). A row whose logits are not finite gets token 0 and NaN aux.
    """
    _check(x, u, weight, norm_weight, temperature, min_p, norm_groups, vocab_size)
    if not len(x):
        return x.new_empty(0, dtype=torch.int64), x.new_empty((0, 3), dtype=torch.float32)
    run, weight = reference, weight if vocab_size is None else weight[:vocab_size]
    if has_kernels(weight):
        from megaplug.kernels import sampler_row_triton, sampler_triton

        is_one_row = x.shape[0] == norm_groups == 1 and weight.is_contiguous()
        run = sampler_row_triton.launch if is_one_row else sampler_triton.launch
    norm = (norm_weight, eps, norm_groups)
    return run(x, weight, *resolve_greedy(u, temperature, min_p), norm)


def resolve_greedy(u: Tensor, temperature: float, min_p: float) -> tuple[Tensor, float, float]:
    """Expresses greedy decoding as sampling: keep only the best tokens, and take the first."""
    if temperature < GREEDY_BELOW:
        return torch.zeros_like(u), 1.0, 1.0
    return u, temperature, min_p


def reference(
    x: Tensor,
    weight: Tensor,
    u: Tensor,
    temperature: float,
    min_p: float,
    norm: tuple[Tensor | None, float, int] = (None, 0.0, 1),
) -> tuple[Tensor, Tensor]:
    """The draw with the logits stored. `norm` is the norm's weight, eps and groups."""
    if norm[0] is not None:
        x = _rms_norm(x, norm[0], *norm[1:])
    return draw_from_logits(x.to(weight.dtype).float() @ weight.float().T, u, temperature, min_p)


def draw_from_logits(
    logits: Tensor, u: Tensor, temperature: float, min_p: float
) -> tuple[Tensor, Tensor]:
    z = logits.float() / temperature
    top = z.amax(-1)
    e = (z - top[:, None]).exp()
    kept = torch.where(e >= min_p, e, 0.0)
    tokens = inverse_cdf(kept, u)
    mass = e.sum(-1)
    aux = torch.stack([top, top + mass.log(), (kept.sum(-1) / mass).log()], dim=1)
    broken = ~aux[:, 1].isfinite()
    return tokens.masked_fill(broken, 0), aux.masked_fill(broken[:, None], math.nan)


def inverse_cdf(masses: Tensor, u: Tensor) -> Tensor:
    """The first entry with mass whose cumulative mass exceeds u times the row's total.

    (batch, n), (batch,) -> that index.
    """
    cumulative = masses.cumsum(-1, dtype=torch.float64)
    goal = u.double()[:, None] * cumulative[:, -1:]
    has_mass = masses > 0
    positions = torch.arange(masses.shape[1], device=masses.device, dtype=torch.int32)
    last = torch.where(has_mass, positions, 0).amax(-1, keepdim=True)
    return torch.where(has_mass & (cumulative > goal), positions, last).amin(-1).long()


def _rms_norm(x: Tensor, norm_weight: Tensor, eps: float, groups: int) -> Tensor:
    slices = x.float().unflatten(-1, (groups, -1))
    normed = torch.nn.functional.rms_norm(slices, slices.shape[-1:], eps=eps)
    return normed.flatten(-2) * norm_weight.float()


def _check(
    x: Tensor,
    u: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None,
    temperature: float,
    min_p: float,
    norm_groups: int,
    vocab_size: int | None,
) -> None:
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1] or u.shape != x.shape[:1]:
        raise ValueError(
            "x, u and weight must be (batch, hidden), (batch,) and (vocab, hidden), "
            f"not {tuple(x.shape)}, {tuple(u.shape)} and {tuple(weight.shape)}"
        )
    if not x.device == u.device == weight.device:
        raise ValueError(f"x, u and weight are on {x.device}, {u.device} and {weight.device}")
    if norm_weight is not None and norm_weight.device != x.device:
        raise ValueError(f"x is on {x.device}, but norm_weight on {norm_weight.device}")
    if norm_weight is not None and norm_weight.shape != x.shape[1:]:
        raise ValueError(f"norm_weight must be ({x.shape[1]},), not {tuple(norm_weight.shape)}")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, not {temperature}")
    if not 0 <= min_p <= 1:
        raise ValueError(f"min_p must be from 0 to 1, not {min_p}")
    if norm_groups < 1 or x.shape[1] % norm_groups:
        raise ValueError(f"norm_groups must divide the width {x.shape[1]}; {norm_groups} does not")
    if vocab_size is not None and not 1 <= vocab_size <= len(weight):
        raise ValueError(f"vocab_size must be from 1 to {len(weight)}, not {vocab_size}")
