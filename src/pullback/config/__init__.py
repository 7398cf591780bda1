"""Objects and whole training runs, built from TOML files."""

from pullback.config._config import Config, load
from pullback.config._errors import ConfigError

__all__ = ["Config", "ConfigError", "load"]
