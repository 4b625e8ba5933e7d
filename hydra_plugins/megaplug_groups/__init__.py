"""Lets any Hydra app list megaplug's config groups in its defaults. Hydra finds it by its place."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin


class MegaplugGroups(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Ours come last, so an app's own option of the same name wins."""
        from megaplug.app import groups

        groups.register()
        if not any(one.path.endswith(str(groups.CONF)) for one in search_path.get_path()):
            search_path.append("megaplug", f"file://{groups.CONF}")
