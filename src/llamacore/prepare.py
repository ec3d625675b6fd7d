"""Making GGUF files: converting a checkpoint, and quantizing a model."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from llamacore.arguments import user_path
from llamacore.conversion.folder import Snapshot
from llamacore.errors import ModelFileError, UnsupportedModelError
from llamacore.formats.atomic import check_target
from llamacore.progress import Progress
from llamacore.sources.location import locate, parse
from llamacore.sources.mmproj import MmprojSource
from llamacore.sources.resolve import fetch


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    size: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    mmproj: MmprojSource = "auto",
    threads: int | None = None,
    progress: Progress = None,
) -> Path:
    """Convert a safetensors checkpoint, a folder or a Hub id, to the GGUF file `out`, and return its path.

    `quantize` is a mix, such as "Q4_K_M" or "BF16", and by default "F16". `size`, `calibration`, `imatrix`
    and `overrides` are as in `llamacore.quantize`. The file appears whole or not at all. An image encoder
    goes in F16 to the file `mmproj`, which by default is beside `out` with `mmproj-` before its name. None
    leaves it out.
    """
    # Imported here so that `from llamacore import *` does not pay for gguf and safetensors.
    from llamacore.conversion.checkpoint import convert_folder
    from llamacore.conversion.vision import convert_encoder, has_encoder
    from llamacore.quantizing.recipe import Recipe

    mix = "F16" if quantize is None and size is None else quantize
    recipe = Recipe(mix, imatrix, overrides, threads, calibration, size)
    target = user_path(out)
    check_target(target, *recipe.files)
    encoder = (
        target.with_name(f"mmproj-{target.name}") if mmproj in ("auto", None) else user_path(mmproj or "")
    )
    place = parse(source, revision)
    if isinstance(place, Path) and place.is_dir():
        snapshot, name = Snapshot(place), place.resolve().name
    elif isinstance(place, Path) or place.names_file:
        raise ValueError(f"convert takes a checkpoint's folder or org/repo, and {source} names a file")
    else:
        from llamacore.sources.hub import Repository, download_descriptions, download_weights

        repository, name = Repository(place.repo, place.revision), place.model_name
        snapshot = download_weights(repository, download_descriptions(repository), progress)
    check_target(target, *snapshot.files)
    with_encoder = mmproj is not None and has_encoder(snapshot.folder)
    if with_encoder:
        check_target(encoder, target, *recipe.files, *snapshot.files)
    elif mmproj not in ("auto", None):
        raise ValueError(f"mmproj cannot be written, since {source} has no image encoder that llamacore runs")
    convert_folder(snapshot, name, target, recipe, progress)
    try:
        if with_encoder:
            convert_encoder(snapshot.folder, encoder, progress)
    except (ModelFileError, UnsupportedModelError) as error:
        if mmproj != "auto":
            raise
        warnings.warn(f"{target} is written without its image encoder: {error}", stacklevel=2)
    return target


def quantize(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    mix: str | None = None,
    *,
    size: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    requantize: bool = False,
    threads: int | None = None,
    progress: Progress = None,
) -> Path:
    """Write the GGUF model `source` to `out` in a mix such as "Q4_K_M", and return its path.

    In place of a mix, `size` is the most bytes that the file may have, and each matrix's type is then chosen
    by measurement. `calibration` is a text, or the `Path` of one, on which the model is run so that its
    rounding errors cancel. That takes minutes, and loses the least.

    `imatrix` is a file of importance, from `llamacore.imatrix` or llama.cpp. `overrides` maps regular
    expressions to types, as in `{"attn_v": "Q8_0"}`; a matrix gets the first that is found in its name.
    A source that is already quantized needs `requantize=True`. The file appears whole or not at all.
    """
    from llamacore.formats.reader import read_model
    from llamacore.quantizing.encoder import write_model
    from llamacore.quantizing.mixes import FLOATS, is_matrix
    from llamacore.quantizing.recipe import Recipe

    recipe = Recipe(mix, imatrix, overrides, threads, calibration, size)
    target = user_path(out)
    check_target(target)
    place = locate(source, None)
    if place.is_dir() if isinstance(place, Path) else not place.names_file:
        raise ValueError(
            f"quantize takes a GGUF file, and {source} names none; for a checkpoint, use convert"
        )
    path = fetch(place, None, threads, progress)
    check_target(target, path, *recipe.files)

    keys, tensors = read_model(path)
    matrices = list(filter(is_matrix, tensors))
    if not matrices:
        raise ModelFileError(f"{path} has no weight matrices; it may be a vocabulary, a LoRA or an imatrix")
    rounded = next((tensor for tensor in matrices if tensor.format not in (*FLOATS, "F64")), None)
    if rounded and not requantize:
        raise ValueError(
            f"{path} is already quantized ({rounded.name} is {rounded.format}), and rounding twice loses "
            "quality; start from an F16 or BF16 file, or pass requantize=True (--allow-requantize)"
        )
    outdated = ("split.", "quantize.imatrix.", "quantize.calibration.")
    kept = {key: value for key, value in keys.items() if not key.startswith(outdated)}
    write_model(target, kept, tensors, recipe, progress, source=path)
    return target
