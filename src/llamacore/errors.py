"""The errors that llamacore raises, beside ValueError and TypeError for wrong arguments."""


class LlamacoreError(Exception):
    """The base of every llamacore error."""


class ModelFileError(LlamacoreError):
    """A model file is damaged, cut short, or not a model."""


class UnsupportedModelError(LlamacoreError):
    """A sound model needs something that llamacore does not have."""


class ContextOverflowError(LlamacoreError):
    """More tokens than the context holds."""


class OutOfMemoryError(LlamacoreError):
    """The weights or the cache do not fit in the memory allowed."""


class DeviceError(LlamacoreError):
    """A device that was asked for by name cannot be used."""


class DeviceWarning(UserWarning):
    """Work runs on another device than the one that was expected."""
