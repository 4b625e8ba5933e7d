import re
from pathlib import Path

import pytest
import yaml

from megaplug import load
from tests import tiny
from tests.config.test_config import DEFAULTS

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_lists_every_key_with_its_default():
    rows = re.findall(
        r"^\| `(\w+\.[\w.]+)` \| `(.*?)` \|", (DOCS / "configuration.md").read_text(), re.M
    )
    assert {key: yaml.safe_load(default) for key, default in rows} == DEFAULTS


def test_the_example_loop_trains_to_its_budget(model_path, tmp_path):
    example = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.S)[0]
    names = {"path": model_path, "steps": [[tiny.batch([64, 50]), tiny.batch([64], seed=1)]] * 4}
    names["folder"] = tmp_path / "saved"
    exec(example, names)
    assert names["metrics"]["gateskip/budget"] == 0.8
    assert names["handle"].gates.last_step.kept() == pytest.approx(0.8, abs=0.05)
    assert load(tmp_path / "saved").gateskip.budget == 0.8
