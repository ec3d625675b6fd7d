"""Which file is taken for a model's image encoder."""

import pytest

from llamacore.sources.location import mmproj_of

MODEL = "Gem-4b-it-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ("mmproj-Gem-4b-it-Q8_0 mmproj-Gem-4b-it-f16 mmproj-Gem-4b-it-bf16", "mmproj-Gem-4b-it-f16"),
        ("Gem-4b-it.mmproj-Q8_0 Other-Q8_0 mmproj-Other-f16", "Gem-4b-it.mmproj-Q8_0"),
        ("mmproj-Gem-4b-it-Q4_K_M mmproj-Gem-4b-it-f16", "mmproj-Gem-4b-it-Q4_K_M"),
        ("mmproj-BF16 mmproj-F16 mmproj-F32 Gem-4b-it-UD-Q8_K_XL", "mmproj-F16"),
        ("mmproj-model-f16", "mmproj-model-f16"),
        ("mmproj", "mmproj"),
        ("mmproj-F16 Other-Q8_0", None),
        ("mmproj-Gem-12b-it-f16", None),
        ("", None),
    ],
)
def test_in_a_folder(others, expected):
    found = mmproj_of(MODEL, [MODEL, *(f"{name}.gguf" for name in others.split())])
    assert found == (expected and f"{expected}.gguf")


def test_in_a_repository_of_one_model_any_name_counts():
    assert mmproj_of(MODEL, [MODEL, "mmproj-vision-f16.gguf"], published=True) == "mmproj-vision-f16.gguf"
