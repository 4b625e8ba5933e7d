"""The table that a run ends with: what changed, where the files are, and how to run them."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megaplug.config.export import GGUF_TYPES, LOSSY_TYPES
from megaplug.reporting.next_commands import K2_HORIZON, next_commands
from megaplug.reporting.run_folder import RunFolder

Line = tuple[str, str]

FEW_TOKENS = 1000  # on fewer, a score says more about the sample than about the model


def sections_of(summary: Mapping[str, Any]) -> dict[str, list[Line]]:
    """The summary in words, by heading. A metric that was not finite is stored as null."""
    summary = {key: math.nan if value is None else value for key, value in summary.items()}
    sections = {
        "Quality": list(_quality(summary)),
        "GGUF files": list(_ggufs(summary)),
        "Compute": list(_compute(summary)),
        "Time": list(_time(summary)),
        "Budgets, against the same weights without gates": list(_budget_curve(summary)),
    }
    return {title: lines for title, lines in sections.items() if lines}


def closing_table(summary: Mapping[str, Any], folder: RunFolder, succeeded: bool) -> str:
    sections = sections_of(summary) | {f"Files in {folder.path}": list(_files(summary, folder))}
    sections["To talk to it"] = list(next_commands(summary, folder)) if succeeded else []
    width = max((len(name) for lines in sections.values() for name, _ in lines), default=0)
    return "\n".join(
        "\n".join([f"\n{title}", *(f"  {name:<{width}}  {text}" for name, text in lines)])
        for title, lines in sections.items()
        if lines
    )


def _quality(summary: Mapping[str, Any]) -> Iterator[Line]:
    if (before := summary.get("eval/perplexity_before")) is not None:
        yield "perplexity before", f"{before:.2f}"
    if (after := summary.get("eval/perplexity")) is not None:
        name = "perplexity" if before is None else "perplexity after"
        yield name, f"{after:.2f} {_on(summary['eval/tokens'], 'held-out tokens')}"
    for key, own in summary.items():
        if (source := key.removeprefix("eval/perplexity/")) != key and own is not None:
            earlier = summary.get(f"eval/perplexity_before/{source}")
            yield f"  of {source}", f"{own:.2f}" + (f", from {earlier:.2f}" if earlier else "")
    if (overlap := summary.get("eval/overlap")) is not None:
        yield "overlap", f"{overlap:.1%} of the scored tokens are in the training text too"
    if (sparse := summary.get("eval/perplexity_sparse")) is not None:
        yield "perplexity sparse", f"{sparse:.2f}, with native-sparse attention"
    if (unrounded := summary.get("export/perplexity_unrounded")) is not None:
        yield "perplexity unrounded", f"{unrounded:.2f}"
    if (exported := summary.get("export/perplexity")) is not None:
        text = f"{exported:.2f}{_how_exported(summary)}"
        if after is None and "eval/tokens" in summary:
            text += f" {_on(summary['eval/tokens'], 'held-out tokens')}"
        yield "perplexity exported", text
    if (unrecovered := summary.get("export/perplexity_unrecovered")) is not None:
        yield "without recovery", f"{unrecovered:.2f}"
    if general := _general(summary):
        yield "general text", general
    if "export/architecture" in summary:
        yield "GGUF", f"{summary['export/architecture']} architecture, {summary['export/dtype']}"
    if "export/status" in summary:
        yield "llama.cpp check", f"{summary['export/status']}: {summary['export/detail']}"
    if "export/k2_horizon_status" in summary:
        status, detail = summary["export/k2_horizon_status"], summary["export/k2_horizon_detail"]
        yield "K2-Horizon check", f"{status}: {detail}"
    if "export/k2_horizon_skipped" in summary:
        yield "no K2-Horizon file", summary["export/k2_horizon_skipped"]
    if "export/skipped" in summary:
        yield "no GGUF", summary["export/skipped"]


def _on(tokens: int, what: str) -> str:
    return f"on {tokens:,} {what}" + ", which are too few to trust" * (tokens < FEW_TOKENS)


def _how_exported(summary: Mapping[str, Any]) -> str:
    if layers := summary.get("export/pruned_layers"):
        return f" without layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
    if share := summary.get("export/pruned_share"):
        return f" without {share:.0%} of its blocks' weights"
    if summary["export/folded"]:
        return " with its gates folded in, skipping nothing"
    return " with its gates dropped" * ("gateskip/budget" in summary)


def _general(summary: Mapping[str, Any]) -> str:
    """Perplexity on text unlike the user's, which rises with what the model forgets."""
    after = " after" * ("eval/general_perplexity_before" in summary)
    labels = {
        "eval/general_perplexity_before": " before",
        "eval/general_perplexity": after,
        "export/general_perplexity_unrounded": " unrounded",
        "export/general_perplexity": " exported",
    }
    scores = [f"{summary[key]:.2f}{label}" for key, label in labels.items() if key in summary]
    if tokens := summary.get("eval/general_tokens"):
        scores.append(_on(tokens, "tokens"))
    return "perplexity " + ", ".join(scores) if scores else ""


def _ggufs(summary: Mapping[str, Any]) -> Iterator[Line]:
    for file in summary.get("export/files", []):
        parts = [f"{file['dtype']}, {file['size_mb']:,.0f} MB"]
        if file["dtype"] in LOSSY_TYPES:
            parts.append(file["method"])
        if file.get("perplexity") is not None:
            parts.append(f"perplexity {file['perplexity']:.2f}")
        if "tokens_per_s" in file:
            parts.append(f"{file['tokens_per_s']:,.0f} tokens/s in llama.cpp on this CPU")
        if "status" in file and file["file"] != "model.gguf":
            parts.append(f"check {file['status']}")
        yield file["file"], ", ".join(parts)


def _compute(summary: Mapping[str, Any]) -> Iterator[Line]:
    if "gateskip/kept" in summary:
        kept, budget = summary["gateskip/kept"], summary["gateskip/budget"]
        yield "kept", f"{kept:.3f} of skippable FLOPs, at budget {budget:.3g}"
    if "router/imbalance" in summary:
        imbalance, dead = summary["router/imbalance"], summary["router/dead_experts"]
        yield "experts", f"the busiest has {imbalance:.2f} x its layer's mean load; {dead} unused"
    if "train/steps" in summary:
        tokens, time_s = summary["train/total_tokens"], summary["train/time_s"]
        yield "trained", f"{summary['train/steps']:,} steps, {tokens:,} tokens in {time_s:,.0f} s"
    if "train/median_tflops" in summary:
        text = f"{summary['train/median_tflops']:,.3g} TFLOP/s a device"
        if "train/median_mfu" in summary:
            text += f" ({summary['train/median_mfu']:.0%} of its bf16 peak)"
        yield "speed", f"{text}, in {summary['train/peak_memory_gib']:.1f} GiB"
    yield from _energy(summary)
    simulated = {k[10:]: value for k, value in summary.items() if k.startswith("simulated/")}
    for name, text in _energy(simulated):
        yield name, f"simulated: {text}"


def _energy(summary: Mapping[str, Any]) -> Iterator[Line]:
    def cost(joules: float, kwh: float) -> str:
        return f"{joules * 1000:,.2f} mJ a token, {kwh * 1000:,.2f} Wh"

    if "energy/mean_power_w" in summary:
        text = f"{summary['energy/mean_power_w']:.0f} W"
        if joules := summary.get("energy/mean_joules_per_token"):
            text += f", {cost(joules, summary['energy/kwh'])}"
        yield "energy", text
        yield "throttler", f"asked for less speed at {summary['throttle/throttles']:,} readings"
    if (slowdown := summary.get("throttle/slowdown_pct")) is not None:
        text = f"{slowdown:.1f}% slower"
        if (most := summary.get("throttle/slowdown_at_most_pct", 0)) > slowdown + 0.05:
            text += f" (at most {most:.1f}%)"
        if (saved := summary.get("throttle/energy_saved_pct")) is None:
            text += "; no saving is measured"
        else:
            text += f", for {abs(saved):.1f}% {'less' if saved > 0 else 'more'} energy a token"
        yield "control", text
        counts = (summary[f"throttle/{n}"] for n in ("slo_windows", "slo_breaks", "limit_windows"))
        text = "{:,}; over the budget {:,}, and for a limit's sake {:,}"
        yield "60 s windows", text.format(*counts)
    for work in ("generated_rows", "generation"):
        if joules := summary.get(f"energy/{work}_joules_per_token"):
            yield work.replace("_", " "), cost(joules, summary[f"energy/{work}_kwh"])


def _time(summary: Mapping[str, Any]) -> Iterator[Line]:
    """The longest stages first."""
    stages = {key[5:-2]: seconds for key, seconds in summary.items() if key.startswith("time/")}
    longest, total = sorted(stages, key=stages.__getitem__, reverse=True), sum(stages.values())
    shown = [stage for stage in longest if stages[stage] >= max(0.5, total / 100)]
    if shown:
        yield "in all", f"{total:,.0f} s"
    for stage in shown:
        yield stage.replace("_", " "), f"{stages[stage]:,.0f} s"


def _budget_curve(summary: Mapping[str, Any]) -> Iterator[Line]:
    for key in summary:
        if key.startswith("curve/") and key.endswith("/perplexity"):
            point = key.removesuffix("perplexity")
            prefill, decode = (
                summary[point + name] / summary["curve/ungated/" + name]
                for name in ("prefill_tokens_per_s", "decode_tokens_per_s")
            )
            stock = summary.get("curve/stock/decode_tokens_per_s")
            over_stock = stock and summary[point + "decode_tokens_per_s"] / stock
            yield (
                point.split("/")[1],
                f"perplexity {summary[key]:.2f}, kept {summary[point + 'kept']:.3f}, "
                f"{summary[point + 'flops']:.2f} x the FLOPs; "
                f"prefill {prefill:.2f} x and decoding {decode:.2f} x as fast"
                + (f", or {over_stock:.2f} x transformers' generate" if stock else ""),
            )


def _files(summary: Mapping[str, Any], folder: RunFolder) -> Iterator[Line]:
    for_k2 = "for a llama.cpp that has K2-Horizon"
    is_k2 = summary.get("export/architecture") == K2_HORIZON
    described: dict[Any, str] = {
        folder.model: "the trained model and its card, for transformers and the hub",
        folder.gguf: for_k2 if is_k2 else "for llama.cpp and Ollama",
        **{folder.gguf_of(dtype): f"the same in {dtype}" for dtype in GGUF_TYPES},
        folder.k2_gguf: for_k2,
        folder.modelfile: "its chat template and stop tokens, for Ollama",
        folder.folded: "a plain Hugging Face folder",
        folder.pruned: "the pruned model, as a plain Hugging Face folder",
        folder.report: "the metrics, plots and samples, for a browser",
        folder.metrics: "every step's metrics",
        folder.summary: "the results above",
        folder.samples: "generated text",
        folder.power: "the GPU's readings",
        folder.power_trace(0, simulated=True): "the simulated GPU's readings",
        folder.trace: "the profiler's trace, for Perfetto",
    }
    for path, text in described.items():
        if path is not None and path.exists():
            large = path in (folder.model, *folder.exports)
            name = path.name + ("/" if path.is_dir() else "")
            yield name, text + (f" ({_size_mb(path):,.0f} MB)" if large else "")


def _size_mb(path: Path) -> float:
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path])) / 1e6
