"""The `model` argument of both classes."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from llamacore import Model

Source: TypeAlias = Model | str | os.PathLike[str]


def opened(model: Source, arguments: Mapping[str, Any]) -> tuple[Model, dict[str, Any]]:
    """The model, opened with those of the arguments that `Model` takes, and the other arguments."""
    known = inspect.signature(Model).parameters
    loading = {name: value for name, value in arguments.items() if name in known}
    if not isinstance(model, Model):
        model = Model(model, **loading)
    elif loading:
        raise ValueError(f"{', '.join(loading)} cannot change a Model that is open. Give it to Model instead")
    return model, {name: value for name, value in arguments.items() if name not in known}
