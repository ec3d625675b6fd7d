"""Random pictures, messages about them, and tiny models that take them."""

import numpy as np
from vision_models import convert_model


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (30, 70, 3), np.uint8)


def question(*items):
    """A user's message of texts and images."""
    parts = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in items
    ]
    return [{"role": "user", "content": parts}]


def write_image_model(folder, name="idefics3"):
    """The model's file, which has its image encoder beside it."""
    return convert_model(name, folder).model
