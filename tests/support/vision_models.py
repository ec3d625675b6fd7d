"""Small random checkpoints of models that take images, and transformers' logits for a prompt with two.

`python tests/support/vision_models.py [NAME...]` stores the results, so that tests need no torch.
"""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file
from tiny_checkpoint import NOTE, added_token, byte_level_tokenizer, edit, edit_weights

from llamacore import _core, convert
from llamacore.vision import open_projector

STORED = Path(__file__).with_name("stored")
MARKERS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<start_of_image>", "<end_of_image>"),
    *("<|image>", "<image|>", "<|vision_start|>", "<|vision_end|>", "[IMG_BREAK]", "[IMG_END]"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
IDS = {text: NOTE + 1 + index for index, text in enumerate(MARKERS)}
TEXTS = [np.random.default_rng(i).integers(5, 256, size).tolist() for i, size in enumerate([7, 5, 6])]
SIZES = [(75, 43), (37, 91)]

_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
}
_TOWER = {"hidden_size": 48, "intermediate_size": 72, "patch_size": 4}
_VISION = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 4, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 2]}
_QWEN_IMAGES = ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 3300}})
_WINDOW = {"sliding_window": 48, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
_GEMMA4 = _TEXT | _WINDOW | {"global_head_dim": 32, "vocab_size_per_layer_input": 320}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 256}
_GEMMA4_IMAGES = ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70})
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision", "sliding_window": 96}


def _mrope(*sections, **more):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections} | more
    }


# The model type, the text model, the encoder, the image processor, and settings of the whole.
MODELS = {
    "idefics3": (
        "idefics3",
        _TEXT | {"model_type": "llama"},
        _VISION | {"image_size": 32},
        ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}),
        {"scale_factor": 2, "pad_token_id": 0},
    ),
    "gemma3": (
        "gemma3",
        _TEXT | _WINDOW | {"query_pre_attn_scalar": 32},
        _VISION | {"image_size": 64, "vision_use_head": False},
        ("Gemma3", {"size": {"height": 64, "width": 64}}),
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4 | _BIDIRECTIONAL | {"hidden_size_per_layer_input": 0},
        _GEMMA4_VISION | {"standardize": True},
        _GEMMA4_IMAGES,
        {},
    ),
    "gemma4-small": (
        "gemma4",
        _GEMMA4 | {"hidden_size_per_layer_input": 32},
        _GEMMA4_VISION | {"use_clipped_linears": True},
        _GEMMA4_IMAGES,
        {},
    ),
    "gemma4-unified": (
        "gemma4_unified",
        _GEMMA4 | _BIDIRECTIONAL,
        {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 32},
        _GEMMA4_IMAGES,
        {},
    ),
    "mistral3": (
        "mistral3",
        _TEXT | {"model_type": "mistral", "sliding_window": None},
        _VISION | {"model_type": "pixtral", "image_size": 80, "hidden_act": "silu", "num_hidden_layers": 3},
        ("Pixtral", {"patch_size": 4, "size": {"longest_edge": 80}}),
        {},
    ),
    "qwen25vl": (
        "qwen2_5_vl",
        _TEXT | _mrope(4, 6, 6),
        _QWEN | {"window_size": 24, "fullatt_block_indexes": [1, 3]},
        _QWEN_IMAGES,
        {},
    ),
    "qwen3vl": ("qwen3_vl", _TEXT | _mrope(6, 5, 4), _QWEN3, _QWEN_IMAGES, {}),
    "qwen3vlmoe": (
        "qwen3_vl_moe",
        _TEXT | _mrope(6, 5, 5) | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
        _QWEN3,
        _QWEN_IMAGES,
        {},
    ),
    "qwen35": (
        "qwen3_5",
        _TEXT
        | _mrope(3, 3, 2, partial_rotary_factor=0.5)
        | {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "full_attention_interval": 2}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        _QWEN3 | {"deepstack_visual_indexes": []},
        _QWEN_IMAGES,
        {},
    ),
}


def images():
    rng = np.random.default_rng(0)
    blots = [Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)) for _ in SIZES]
    return [blot.resize(size, 0) for blot, size in zip(blots, SIZES, strict=True)]


@dataclass
class Case:
    folder: Path
    model: Path
    mmproj: Path
    expected: np.ndarray  # transformers' logits for the text's tokens


def convert_model(name, folder):
    """The checkpoint, whose tokenizer has all types' markers, and its two files."""
    with np.load(STORED / f"vision-{name}.npz") as stored:
        assert stored["settings"].item() == json.dumps(MODELS[name]), "run tests/support/vision_models.py"
        write_checkpoint(json.loads(stored["layout"].item()), folder / name)
        case = Case(folder / name, folder / "model.gguf", folder / "mmproj.gguf", stored["results"])
    convert(case.folder, case.model, quantize="F32", mmproj=case.mmproj, progress=False)
    return case


def write_checkpoint(layout, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for file, fields in layout["files"].items():
        edit(folder / file, **fields)
    rng, weights = np.random.default_rng(0), {}
    for name, (shape, ones) in sorted(layout["tensors"].items()):
        if name.endswith(("_min", "_max")):
            values = rng.uniform(1, 2) * (1 if name.endswith("_max") else -1)
        elif len(shape) == 1:
            values = rng.normal(-2 if "A_log" in name else ones or "std_scale" in name, 0.2, shape)
        else:
            values = rng.normal(0, 0.5 if "pos" in name or "conv1d" in name else 0.125, shape)
        if "gemma4" in layout["files"]["config.json"]["model_type"] and "q_norm" in name:
            values /= 6  # its scores have no other scale
        weights[name] = np.array(values, np.float16).astype(np.float32)  # so that F16 loses nothing
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer = byte_level_tokenizer()
    tokenizer["added_tokens"] += [added_token(index, text) for text, index in IDS.items()]
    edit(folder / "tokenizer.json", **tokenizer)
    edit(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>")
    return folder


def transpose_experts(folder):
    """As in the published Qwen3-VL."""
    weights = load_file(folder / "model.safetensors")
    edit_weights(folder, {key: w.swapaxes(1, 2).copy() for key, w in weights.items() if ".experts." in key})


def load_engine(path, gpu=None, **options):
    usual = {"isa": _core.instruction_sets()[-1], "threads": 2, "lock": False, "cache_bytes": 1 << 28}
    file = _core.Gguf(os.fsencode(path))
    return _core.Engine(
        file, packs=lambda size, _: (size, False), progress=lambda _: None, gpu=gpu, **usual | options
    )


def load_encoder(path, gpu=None):
    file = _core.Gguf(os.fsencode(path))
    isa = _core.instruction_sets()[-1]
    return open_projector(file), _core.VisionEncoder(
        file, isa=isa, threads=2, gpu=gpu, progress=lambda _: None
    )


def prompt_of(mmproj, gpu=None, row_end=IDS["[IMG_BREAK]"]):
    """The tokens, with -1 for an image's rows, and each run's arguments. A token stands for each marker."""
    projector, encoder = load_encoder(mmproj, gpu)
    tokens, runs = list(TEXTS[0]), []
    for image, text in zip(images(), TEXTS[1:], strict=True):
        layout = projector.layout(*image.size)
        for run, marker, picture in zip(layout[1::2], layout[2::2], projector.prepare(image), strict=True):
            rows = projector.encode(encoder, picture, lambda: None)
            runs.append((len(tokens), run.count, run.columns, projector.attention, rows))
            tokens += [-1] * run.count + [row_end if marker == "[IMG_BREAK]" else 1]
        tokens += text
    return np.array(tokens), runs


def step(engine, sequence, tokens, runs):
    span = _core.Span(sequence, list(tokens), len(tokens))
    span.images = [_core.ImageSpan(*run) for run in runs]
    return engine.step([span], 0, lambda: None, None)[0]


def new_sequence(engine):
    return engine.new_sequence(1024, 0, ("f16", "f16"))


def logits_of(model, mmproj, gpu=None, row_end=IDS["[IMG_BREAK]"]):
    engine, (tokens, runs) = load_engine(model, gpu), prompt_of(mmproj, gpu, row_end)
    return step(engine, new_sequence(engine), tokens, runs)[(tokens >= 0) & (tokens != row_end)]


def make_layout(name, **text_changes):
    """What transformers saves: its JSON files, and each tensor's shape and whether it starts as ones."""
    import transformers

    kind, text, vision, _, whole = json.loads(json.dumps(MODELS[name]))
    token = "image_token_index" if kind in ("gemma3", "mistral3") else "image_token_id"
    whole |= {"text_config": text | text_changes, "vision_config": vision, token: IDS["<image>"]}
    config = transformers.AutoConfig.for_model(kind, **whole)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        _processor(name).save_pretrained(folder)
        weights = load_file(folder / "model.safetensors")
        return {
            "files": {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))},
            "tensors": {key: [w.shape, bool((w == 1).all())] for key, w in weights.items()},
        }


def _processor(name, **changes):
    import importlib

    kind, settings = MODELS[name][3]
    module = {"Qwen2VL": "qwen2_vl"}.get(kind, kind.lower())
    source = importlib.import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    return getattr(source, f"{kind}ImageProcessorPil")(**settings | changes)


def _their_inputs(name, row_end):
    """The processor's tensors, and for each image the tokens of each run."""
    kind, fill = MODELS[name][0], [IDS["<image>"]]
    if kind == "idefics3":
        inputs = _processor(name)([images()], return_row_col_info=True, return_tensors="pt")
        tiles = np.multiply(inputs.pop("rows")[0], inputs.pop("cols")[0]) + 1
        return inputs, [[fill * 16] * int(count) for count in tiles]
    if kind == "mistral3":
        inputs = _processor(name)(images(), patch_size=8, return_tensors="pt")
        grids = (inputs["image_sizes"] // 8).tolist()
        return inputs, [[((fill * columns + [row_end]) * rows)[:-1]] for rows, columns in grids]
    # The unified model's own processor needs torchvision. It differs from Gemma 4's by joining the patches.
    joined = {"patch_size": 12, "pooling_kernel_size": 1} if kind == "gemma4_unified" else {}
    inputs = _processor(name, **joined)(images(), return_tensors="pt")
    inputs.pop("num_crops", None)
    counts = inputs.pop("num_soft_tokens_per_image", [16, 16])
    if "image_grid_thw" in inputs:
        counts = inputs["image_grid_thw"].prod(1) // 4
    return inputs, [[fill * int(count)] for count in counts]


def _resize_as_pillow_12(image, size, *arguments, resize=Image.Image.resize, **options):
    """Later versions may scale the height first, which gives other pixels."""
    return resize(resize(image, (size[0], image.height), *arguments, **options), size, *arguments, **options)


def their_logits(name, folder, row_end=IDS["[IMG_BREAK]"]):
    import torch
    import transformers

    with mock.patch.object(Image.Image, "resize", _resize_as_pillow_12):
        inputs, runs = _their_inputs(name, row_end)
    ids = list(TEXTS[0])
    for image, text in zip(runs, TEXTS[1:], strict=True):
        ids += [token for run in image for token in [*run, 1]] + text
    inputs["input_ids"] = ids = torch.tensor([ids])
    if name not in ("idefics3", "mistral3"):
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == IDS["<image>"]).long()
    options = {"dtype": "float32", "attn_implementation": "eager"}
    with torch.no_grad():
        logits = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)(**inputs).logits
    return logits[(ids != IDS["<image>"]) & (ids != row_end)].numpy()


if __name__ == "__main__":
    for each in sys.argv[1:] or MODELS:
        made = make_layout(each)
        with tempfile.TemporaryDirectory() as place:
            results = their_logits(each, write_checkpoint(made, Path(place)))[:, :64]
        recipe = {"settings": json.dumps(MODELS[each]), "layout": json.dumps(made)}
        np.savez_compressed(STORED / f"vision-{each}.npz", **recipe, results=results)
