"""Where chat templates put images."""

import pytest
from tiny_model import VOCABULARY

from llamacore import Tokenizer

IMAGE = {"type": "image", "image": b"never read"}
PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
ONLY_PARTS = (
    "{% for m in messages %}[{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text | trim }}"
    "{% elif p.type == 'image' and m.role == 'user' %}<pic>{% endif %}{% endfor %}]{% endfor %}"
)


def render(template, *parts, role="user"):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    before = [] if role == "user" else [{"role": "user", "content": "q"}]
    return Tokenizer(VOCABULARY, chat_template=template).render([*before, {"role": role, "content": content}])


def test_a_template_that_reads_parts_places_the_images():
    assert render(ONLY_PARTS, IMAGE, " a ", IMAGE, "b") == "[user:<pic>a<pic>b]"
    assert render(ONLY_PARTS, "a", IMAGE) == "[user: a<pic>]"
    assert render(ONLY_PARTS, "a") == "[user: a]"


def test_an_image_that_a_template_has_no_place_for_stays_in_the_text():
    assert render(PLAIN, "a", IMAGE, "b") == "[user:a<image>b]"
    assert render(ONLY_PARTS, IMAGE, "a", role="assistant") == "[user: q][assistant: <pic>a]"


def test_a_tokenizer_alone_has_no_ids_for_an_image():
    with pytest.raises(ValueError, match="only a Model"):
        Tokenizer(VOCABULARY).encode_chat([{"role": "user", "content": [IMAGE]}])
