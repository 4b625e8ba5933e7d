"""Runs an exported file in llama.cpp, and compares its tokens and logits with ours."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

OLDEST_RUNTIME = "0.3.38"  # the first llama-cpp-python known to have the architecture
F32_LOGIT_LIMIT = 1e-3
# Our side has the file's rounded weights, but llama.cpp also rounds activations to match them.
KL_LIMITS = {"f16": 1e-3, "bf16": 5e-3, "q8_0": 2e-2, "q4_0": 2e-2}
# Text on which ways of splitting differ: digits, runs of spaces, joiners and combining marks.
PROBE_TEXT = (
    "It's 12345 o'clock; x  1, they'LL say.\n\n\tIndented  twice "
    "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645 \u0928\u092e\u0938\u094d\u0924\u0947 "
    "cafe\u0301 \U0001f642"
)


@dataclass(frozen=True)
class Verdict:
    status: str  # passed, failed or unchecked
    detail: str
    figures: dict[str, float] = field(default_factory=dict)


def check_in_llama_cpp(
    path: Path, model: Any, tokenizer: Any, tokens: Sequence[int], dtype: str
) -> Verdict:
    """Compares the file with `model`, on the CPU, at every position of `tokens`."""
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError):
        return Verdict("unchecked", "llama-cpp-python, the `llama` extra, is not installed")
    if Version(llama_cpp.__version__) < Version(OLDEST_RUNTIME):
        return Verdict(
            "unchecked",
            f"llama-cpp-python {llama_cpp.__version__} is too old for K2-Horizon; "
            f"{OLDEST_RUNTIME} works",
        )
    try:
        their_ids, theirs = _run(llama_cpp, path, tokens)
    except (ValueError, RuntimeError) as error:
        return Verdict("failed", f"llama.cpp cannot run the file: {error}")

    if their_ids != tokenizer(PROBE_TEXT, add_special_tokens=False)["input_ids"]:
        return Verdict("failed", "llama.cpp splits text into other tokens than the tokenizer does")
    with torch.no_grad():
        ours = model(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits[0]
    logit_error = float((ours - theirs).abs().max())
    ours, theirs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
    kl = float((ours.exp() * (ours - theirs)).sum(-1).mean())

    if dtype == "f32":
        measure, value, limit = "largest logit error", logit_error, F32_LOGIT_LIMIT
    else:
        measure, value, limit = "KL divergence", kl, KL_LIMITS[dtype]
    return Verdict(
        "passed" if value <= limit else "failed",
        f"{measure} {value:.1e} over {len(tokens)} tokens, limit {limit:.0e}",
        {"export/max_logit_error": logit_error, "export/kl": kl},
    )


def _run(llama_cpp: Any, path: Path, tokens: Sequence[int]) -> tuple[list[int], Tensor]:
    """llama.cpp's ids for the probe text, and its (tokens, vocab) logits."""
    runtime = llama_cpp.Llama(
        str(path),
        n_ctx=max(256, len(tokens)),
        n_threads=torch.get_num_threads(),
        n_threads_batch=torch.get_num_threads(),
        logits_all=True,
        type_k=llama_cpp.GGML_TYPE_F32,  # the default f16 cache alone costs 7e-3
        type_v=llama_cpp.GGML_TYPE_F32,
        yarn_beta_fast=-1.0,  # the defaults would override the file's
        yarn_beta_slow=-1.0,
        verbose=False,
    )
    try:
        runtime.eval(list(tokens))
        logits = torch.from_numpy(np.array(runtime.scores[: len(tokens)]))
        return runtime.tokenize(PROBE_TEXT.encode(), add_bos=False), logits
    finally:
        runtime.close()
