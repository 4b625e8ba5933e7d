"""Keeps access tokens and keys out of what a run writes."""

import json
import os
import re
from typing import Any

HIDDEN = "<hidden>"
_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY")
_KEY = re.compile(r"((hf|hub|auth|use_auth|access)_)?token|(\w*_)?(api_key|secret\w*|password)")
_VALUE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|wandb_v1_\w{30,})"
    r"|(?<=://)[^/\s:@\"]+:[^/\s@\"]+(?=@)"
    r"|(?:(?<=[?&]token=)|(?<=Signature=)|(?<=[?&]sig=))[\w%.~+/-]+"
)


def names_a_secret(key: str) -> bool:
    return bool(_KEY.fullmatch(key.lower()))


def redacted(text: str) -> str:
    for name in _VARIABLES:
        if len(secret := os.environ.get(name, "")) >= 8:
            text = text.replace(secret, HIDDEN)
    return _VALUE.sub(HIDDEN, text)


def redacted_json(value: Any) -> Any:
    return json.loads(redacted(json.dumps(value)), object_hook=_without_secrets)


def _without_secrets(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: HIDDEN if names_a_secret(key) else value for key, value in mapping.items()}
