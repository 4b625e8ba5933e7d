"""What each figure must reach, as a ratio to what was measured beside it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.timing import Figures


class Target(NamedTuple):
    work: str
    against: str
    measured: float
    bound: float
    at_most: bool

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


def all_targets(parts: Figures) -> Iterator[Target]:
    readers = (_sampler, _loss, _dense, _fp8, _moe, _generation, _skipping)
    for read in readers:
        if (part := parts.get(read.__name__[1:])) is not None:
            yield from read(part["rows"])


def _sampler(rows: Figures) -> Iterator[Target]:
    for batch in dict.fromkeys(name.split(",")[0] for name in rows):
        both = [row for name, row in rows.items() if name.startswith(f"{batch},")]
        slower = max(row["megaplug"]["ms"] / row["matmul"]["ms"] for row in both)
        bound = 1.10 if int(batch) <= 64 else 1.35
        yield Target(f"Sampler, B = {batch}", "x the bare matmul's time", slower, bound, True)
    scratch = max(row["scratch bytes"] for row in rows.values())
    yield Target("Sampler, largest batch", "MB of scratch", scratch / 1e6, 140, True)


def _loss(rows: Figures) -> Iterator[Target]:
    ours, masked = rows["megaplug"], rows["megaplug, half the labels masked"]
    bare = rows["three matmuls"]["ms"]
    yield Target("Loss", "x the three bare matmuls' time", ours["ms"] / bare, 1.15, True)
    yield Target("Loss", "GiB", ours["bytes"] / 2**30, 2.1, True)
    yield Target("Loss, half masked", "x its unmasked time", masked["ms"] / ours["ms"], 0.6, True)


def _dense(rows: Figures) -> Iterator[Target]:
    peers = (row for name, row in rows.items() if "megaplug" not in name and "failed" not in row)
    best: Figures = max(peers, key=lambda row: row["tokens_per_s"], default={})
    ours, fp8, stock = rows["megaplug"], rows["megaplug, FP8"], rows["transformers"]
    for work, against, one, other, key, bound in (
        ("bf16", "x the best peer's tokens/s", ours, best, "tokens_per_s", 1.03),
        ("bf16", "x that peer's memory", ours, best, "bytes", 0.85),
        ("FP8", "x the best bf16 peer's tokens/s", fp8, best, "tokens_per_s", 1.25),
        ("FP8", "x transformers' joules a token", fp8, stock, "joules_per_token", 0.6),
    ):
        yield Target(f"Dense step, {work}", against, _ratio(one, other, key), bound, bound < 1)


def _fp8(rows: Figures) -> Iterator[Target]:
    pairs = (pair for row in rows.values() for pair in zip(row["fp8"], row["bf16"], strict=True))
    widest = max(abs(fp8 / bf16 - 1) for fp8, bf16 in pairs)
    yield Target("FP8's loss", "% from bf16's, at the widest", 100 * widest, 1, True)


def _moe(rows: Figures) -> Iterator[Target]:
    yield from _ahead("MoE step", rows, "megaplug", {"transformers": 1.5, "compiled": 1})


def _generation(rows: Figures) -> Iterator[Target]:
    for batch, row in rows.items():
        work = f"Generation, B = {batch}"
        yield from _ahead(work, row, "megaplug", {"transformers": 2})
        yield from _ahead(
            f"{work}, `generate.compile`", row, "megaplug, compiled", {"compiled, static cache": 1}
        )


def _skipping(rows: Figures) -> Iterator[Target]:
    for work, bound in (("prefill", 1.12), ("decode, B = 1", 1.08)):
        ratio = rows[work]["gated"] / rows[work]["ungated"]
        if abs(rows[work]["kept"] - 0.8) > 0.02:  # then it is another budget's figure
            ratio = math.nan
        yield Target(f"Skipping, {work}", "x the ungated model's tokens/s", ratio, bound, False)


def _ahead(work: str, rows: Figures, ours: str, bounds: dict[str, float]) -> Iterator[Target]:
    for peer, bound in bounds.items():
        whose = "transformers'" if peer == "transformers" else "compiled transformers'"
        ratio = _ratio(rows[ours], rows[peer], "tokens_per_s")
        yield Target(work, f"x {whose} tokens/s", ratio, bound, False)


def _ratio(one: Figures, other: Figures, key: str) -> float:
    """NaN, which meets no target, if either has failed."""
    return float(one.get(key, math.nan) / other.get(key, math.nan))
