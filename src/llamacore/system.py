"""What llamacore finds on this machine."""

import platform
from typing import Any

from llamacore import _core
from llamacore._version import __version__
from llamacore.hardware.resources import available_memory, default_threads, instruction_set


def system_info() -> dict[str, Any]:
    """The version, the instruction set in use (`isa`) and those usable, default threads and free memory."""
    return {
        "version": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "isa": instruction_set(),
        "instruction_sets": _core.instruction_sets(),
        "threads": default_threads(),
        "available_memory": available_memory(),
    }
