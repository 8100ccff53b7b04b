"""Loading and validation of the TOML config file."""

from foldproof.config.loading import load_config
from foldproof.config.root import Config

__all__ = ["Config", "load_config"]
