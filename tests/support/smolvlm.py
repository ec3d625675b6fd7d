"""Holds GGUF files with SmolVLM's real weights against transformers."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont
from reference import mean_kl
from vision_models import load_encoder, load_engine, new_sequence, step

from llamacore import Tokenizer
from llamacore.vision import Run

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
BEFORE, AFTER = "<|im_start|>User:", "What word is written here?<end_of_utterance>\nAssistant: The word is"


def checkpoint():
    return Path(snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def sign(word):
    image = Image.new("RGB", (401, 93), "white")
    ImageDraw.Draw(image).text((90, 10), word, "black", ImageFont.load_default(60))
    return image


def divergence(model, mmproj):
    """The KL divergence from transformers' logits, after a check that the prompt's ids are the same."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    folder, image = checkpoint(), sign("HARBOR")
    # One picture, in place of the usual five to seventeen. The ids are also checked with all of them.
    images = Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": 512})
    processor = transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(folder), 64)
    prompt = f"{BEFORE}<image>{AFTER}"
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    with torch.no_grad():
        peer = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        expected = peer(**inputs).logits[0].numpy()

    projector, encoder = load_encoder(mmproj)
    tokenizer = Tokenizer.load(model)

    def ids_for(size):
        parts = ["<image>" * p.count if isinstance(p, Run) else p for p in projector.layout(*size)]
        return tokenizer.encode("".join([BEFORE, *parts, AFTER]))

    for size in [(640, 480), (333, 1001), image.size]:
        theirs = processor(text=prompt, images=[image.resize(size)], size={"longest_edge": 2048})
        assert ids_for(size) == theirs["input_ids"][0]
    projector._longest = 512
    tokens = np.array(ids_for(image.size))
    assert tokens.tolist() == inputs["input_ids"][0].tolist()

    starts = np.flatnonzero(tokens == peer.config.image_token_id)[::64].tolist()
    rows = [projector.encode(encoder, picture, lambda: None) for picture in projector.prepare(image)]
    engine = load_engine(model)
    runs = [(start, 64, 8, "causal", each) for start, each in zip(starts, rows, strict=True)]
    logits = step(engine, new_sequence(engine), tokens, runs)
    return mean_kl(expected, logits)
