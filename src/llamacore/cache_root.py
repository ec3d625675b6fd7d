"""The folder in which llamacore caches converted models and compiled GPU kernels."""

import os
from pathlib import Path

from llamacore.arguments import user_path

_VERSION = "v1"


def cache_root() -> Path:
    if chosen := os.environ.get("LLAMACORE_CACHE"):
        return user_path(chosen).absolute() / _VERSION
    from platformdirs import user_cache_path

    return user_cache_path("llamacore", appauthor=False) / _VERSION


def programs_folder() -> Path:
    """The folder for compiled GPU kernels."""
    return cache_root() / "programs"
