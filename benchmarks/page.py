"""Fills the tables of docs/performance.md. Each stands between two comments that name it."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.timing import Results

RESULTS = Path(__file__).parent / "results.json"
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_TABLE = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def write(parts: Results, path: Path) -> None:
    path.write_text(filled((path if path.exists() else PAGE).read_text("utf-8"), parts), "utf-8")


def filled(text: str, parts: Results) -> str:
    def table(name: str) -> str:
        if name == "machine":
            return _machine(parts)
        return _TABLES[name](parts[name]["rows"]) if name in parts else "Not measured.\n"

    return _TABLE.sub(lambda found: found[1] + table(found[2]) + found[3], text)


def _machine(parts: Results) -> str:
    machines = (dict(part["on"]) for part in parts.values())
    lines = (
        f"{on.pop('gpu')}, {on.pop('date')}: {', '.join(map(' '.join, on.items()))}.\n"
        for on in machines
    )
    return "".join(dict.fromkeys(lines))


def _sampler(rows: Results) -> str:
    names = ("matmul", "megaplug", "megaplug, no graph", "stored logits", "compiled", "eager")
    return _table(
        ("Batch size, logits", "Tokens kept", *names, "Scratch, MB"),
        (
            (
                name,
                f"{row['kept tokens']:,.0f}",
                *(_cell(row[contender], "ms", ".3f") for contender in names),
                _cell(row, "scratch bytes", ".1f", 1e-6),
            )
            for name, row in rows.items()
        ),
    )


def _columns(*columns: tuple[str, str, str, float]) -> Callable[[Results], str]:
    """A table with a line for each contender. A column is its title, key, format and factor."""
    return lambda rows: _table(
        ("", *(column[0] for column in columns)),
        ((name, *(_cell(row, *column[1:]) for column in columns)) for name, row in rows.items()),
    )


_loss = _columns(
    ("ms", "ms", ".1f", 1), ("Extra GiB", "bytes", ".2f", 2**-30), ("Error", "error", ".1e", 1)
)
_step = _columns(
    ("Tokens/s", "tokens_per_s", ",.0f", 1),
    ("ms per step", "step_ms", ",.0f", 1),
    ("Peak GiB", "bytes", ".1f", 2**-30),
    ("mJ per token", "joules_per_token", ".1f", 1000),
    ("MFU", "mfu", ".0%", 1),
)


def _generation(rows: Results) -> str:
    names = next(iter(rows.values()))
    return _table(
        ("Tokens/s", *(f"Batch size {batch}" for batch in rows)),
        (
            (name, *(_cell(row[name], "tokens_per_s", ",.0f") for row in rows.values()))
            for name in names
        ),
    )


def _fp8(rows: Results) -> str:
    windows = len(next(iter(rows.values()))["bf16"])
    return _table(
        ("Mean loss in each part of the run", *map(str, range(1, windows + 1))),
        (
            (f"{name}, {precision}", *(f"{loss:.3f}" for loss in losses))
            for name, row in rows.items()
            for precision, losses in row.items()
        ),
    )


_TABLES = {"sampler": _sampler, "loss": _loss, "generation": _generation, "fp8": _fp8}
_TABLES |= dict.fromkeys(("dense", "moe", "mova"), _step)


def _cell(row: Results, key: str, form: str, factor: float = 1) -> str:
    if "failed" in row:
        return "fails"
    return "" if row.get(key) is None else format(row[key] * factor, form)


def _table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (titles, ["---"] * len(titles), *lines))
