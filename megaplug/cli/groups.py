"""Where the config groups are, and what Hydra needs to compose them."""

import dataclasses
from pathlib import Path
from typing import Self

from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf

from megaplug.cli import resolvers
from megaplug.config import JobConfig

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the configs inside the package, a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_read_header = ConfigSource._get_header_dict


class _Shared(ConfigNode):
    """A stored config that is not deep-copied. Hydra copies its whole store for each group that
    `--help` lists, which would take a second, and copies a node again anyway when it loads it."""

    def __deepcopy__(self, _: object) -> Self:
        return self


def register() -> None:
    """Gives Hydra the dataclasses' defaults, and the resolvers that experiments use.

    The defaults go in as a plain mapping. A structured schema would refuse the model's extra keys,
    and its messages do not say what is allowed.
    """
    store, schema = ConfigStore.instance(), dataclasses.asdict(JobConfig())
    schema["gateskip"]["budget_warmup_steps"] = "${budget_warmup:${train.steps},${.enabled}}"
    store.store(name="schema", node=schema)
    store.repo["schema.yaml"] = _Shared(**vars(store.repo["schema.yaml"]))
    register_resolvers()
    # Hydra would not see a `# @package` line behind a byte-order mark. No plugin can read the file
    # in its place, since Hydra refuses a second source for file://. Other apps do not call this.
    ConfigSource._get_header_dict = staticmethod(  # type: ignore[method-assign]
        lambda config_text: _read_header(config_text.removeprefix("\ufeff"))
    )


def register_resolvers() -> None:
    for resolver in (
        resolvers.by_machine,
        resolvers.if_true,
        resolvers.share_of,
        resolvers.budget_warmup,
    ):
        if not OmegaConf.has_resolver(resolver.__name__):  # it may be another app's
            OmegaConf.register_new_resolver(resolver.__name__, resolver)
