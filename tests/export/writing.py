"""Exports a model that a test holds in memory."""

import tempfile

import torch
from safetensors.torch import save_file

from megaplug.errors import ExportError
from megaplug.export.folding import folds_for
from megaplug.export.gguf import architectures
from megaplug.export.gguf.layout import Layout
from megaplug.export.gguf.reader import GgufReader
from megaplug.export.gguf.vocabulary import Vocabulary
from megaplug.export.gguf.writer import Quantizer, stream_gguf
from megaplug.export.weights import ModelWeights
from megaplug.models.experts.routers import has_added_biases
from megaplug.models.io.weight_files import WeightFiles


@torch.no_grad()
def write_gguf(model, tokenizer, name, dtype, path, architecture="native", constants=None):
    """Writes an ungated fp32 model, and rounds its weights to what the file holds."""
    adapter = architectures.choose(model.config, architecture, has_added_biases(model)).main
    with tempfile.TemporaryDirectory() as folder:
        state = {key: tensor.contiguous().clone() for key, tensor in model.state_dict().items()}
        save_file(state, f"{folder}/model.safetensors")
        weights = ModelWeights(
            WeightFiles.at(folder, model.config), model, constants and folds_for(model, constants)
        )
        layout, vocabulary = (
            Layout(weights, adapter, dtype),
            Vocabulary.of(tokenizer, model.config.vocab_size),
        )
        stream_gguf(layout, vocabulary, name, path, Quantizer())
    reader = GgufReader(path, layout)
    for key, parameter in model.named_parameters():
        parameter.copy_(reader.as_parameter(key, parameter.shape, parameter.device))
    return adapter


def unsupported_reason(config, tokenizer, architecture="native"):
    try:
        architectures.choose(config, architecture)
        Vocabulary.of(tokenizer, config.vocab_size)
    except ExportError as error:
        return str(error)
    return None
