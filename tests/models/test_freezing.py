import re

import pytest

from megaplug.errors import ConfigError
from megaplug.models.freezing import freeze
from tests import tiny


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("model.layers.1", [1]),
        ("model.layers.?", range(10)),
        ("model.layers.{*}", range(12)),
        ("model.layers.{9-11}", [9, 10, 11]),
        ("*.1?", [10, 11]),
    ],
)
def test_patterns_match_whole_module_names(pattern, layers):
    model = tiny.model(num_hidden_layers=12)
    freeze(model, [pattern])
    prefixes = tuple(f"model.layers.{layer}." for layer in layers)
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad != name.startswith(prefixes), name


@pytest.mark.parametrize(
    "pattern", ["layers.0", "model.layers.{5-2}", "model.norm.weight", "(", ""]
)
def test_a_pattern_that_matches_nothing_is_an_error(pattern):
    with pytest.raises(ConfigError, match=re.escape(f"model.freeze holds {pattern!r}")):
        freeze(tiny.model(), [pattern])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
def test_the_embedding_has_one_name_in_every_model(kind):
    model = tiny.model(kind)
    freeze(model, ["embedding"])
    (frozen,) = (weight for weight in model.parameters() if not weight.requires_grad)
    assert frozen is model.get_input_embeddings().weight
