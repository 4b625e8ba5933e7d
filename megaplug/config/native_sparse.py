"""The `model.native_sparse` block."""

from dataclasses import dataclass

from megaplug.config.checking import Section, option
from megaplug.errors import ConfigError

_SIZES = {"block_size": (16, 32, 64, 128), "pool_size": (2, 4, 8, 16)}


@dataclass
class NativeSparseConfig(Section):
    block_size: int | None = option(None, at_least=1)
    """The tokens in a block of [native-sparse attention](long-context.md): 16, 32, 64 or 128. Any
    key of these four that is null keeps the value that the model was saved with, or else its
    default. This one's is 128."""
    window: int | None = option(None, at_least=1)
    """The latest tokens that a query sees, in whole blocks, of which the last is its own. The
    default is 4096."""
    blocks: int | None = option(None, at_least=0)
    """The blocks that a query chooses, between the first block and its window. The default is
    15."""
    pool_size: int | None = option(None, at_least=1)
    """Blocks are scored by the means of so many keys: 2, 4, 8 or 16. Fewer find a single key more
    surely, and take longer. The default is 16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, sizes in _SIZES.items():
            if (size := getattr(self, name)) not in (None, *sizes):
                allowed = ", ".join(map(str, sizes))
                raise ConfigError(f"{name} cannot be {size}. Allowed: one of {allowed}.")

    def given(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if value is not None}
