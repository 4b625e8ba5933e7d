"""llama.cpp's architectures, one adapter each, and the choice among them."""

from dataclasses import dataclass
from typing import Any

from megaplug.errors import ExportError
from megaplug.export.gguf.architectures.base import Architecture
from megaplug.export.gguf.architectures.deci import SIZES, Deci
from megaplug.export.gguf.architectures.gemma import Gemma2, Gemma3
from megaplug.export.gguf.architectures.gpt2 import Gpt2
from megaplug.export.gguf.architectures.k2_horizon import K2Horizon
from megaplug.export.gguf.architectures.llama import Llama
from megaplug.export.gguf.architectures.mistral3 import Mistral3
from megaplug.export.gguf.architectures.phi3 import Phi3
from megaplug.export.gguf.architectures.qwen import Qwen2, Qwen3, Qwen3Moe
from megaplug.export.gguf.architectures.smollm3 import SmolLM3

_ADAPTERS = (Llama, Mistral3, SmolLM3, Qwen2, Qwen3, Qwen3Moe, Gemma2, Gemma3, Phi3, Gpt2)
NATIVE: dict[str, type[Architecture]] = {
    **{model_type: adapter for adapter in _ADAPTERS for model_type in adapter.model_types},
    "k2_horizon": K2Horizon,
}


@dataclass(frozen=True)
class Choice:
    """The architectures in which a model is written."""

    main: Architecture
    beside: K2Horizon | None = None
    why_not_native: str | None = None
    why_not_beside: str | None = None


def choose(config: Any, wanted: str, added_biases: bool = False) -> Choice:
    """`wanted` is `export.architecture`. Raises ExportError if the model has no GGUF.

    K2-Horizon stands in where the model's own architecture cannot express it, as with selection
    biases that training has added.
    """
    if (adapter := NATIVE.get(config.model_type)) is None:
        raise ExportError(
            f"only {', '.join(sorted(NATIVE))} models export, not {config.model_type}"
        )
    if getattr(config, SIZES, None) and wanted != "k2-horizon":
        uneven = "its layers differ in size" if wanted == "both" else None
        return Choice(Deci(config, added_biases), why_not_beside=uneven)
    if wanted == "k2-horizon" or adapter is K2Horizon:
        return Choice(K2Horizon(config, added_biases))
    try:
        native = adapter(config, added_biases)
    except ExportError as refusal:
        try:
            return Choice(K2Horizon(config, added_biases), why_not_native=str(refusal))
        except ExportError:
            raise refusal from None
    try:
        return Choice(native, K2Horizon(config, added_biases) if wanted == "both" else None)
    except ExportError as refusal:
        return Choice(native, why_not_beside=str(refusal))
