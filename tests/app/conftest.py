import json

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "addresses.jsonl"
    path.write_text("".join(json.dumps({"text": tiny.address(i)}) + "\n" for i in range(24)))
    return path
