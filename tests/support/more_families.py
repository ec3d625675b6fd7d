"""Further cases for families.py, which adds the sizes that all have in common."""

DECODERS = {}  # name: (model_type, settings)
VARIANTS = {}  # name: (a family's name, other settings)
KINDS = {}  # as DECODERS, for other model types that give one of the families
REPRESENTATIVES = []
TEXT_SEEDS = {}


def adjust(kind, name, values):
    """The random values of the tensor `name`, in a checkpoint whose model_type is `kind`."""
    return values
