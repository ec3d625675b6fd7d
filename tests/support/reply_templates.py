"""Small chat templates, one for each way to write calls, and the publishers' where they are at hand."""

import os
import re
from pathlib import Path

from vocabularies import DATA

_TURNS = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '' }}"
    "{% if m.reasoning_content %}THINK{% endif %}TEXT"
    "{% if m.tool_calls %}OPEN"
    "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}CLOSE{% endif %}"
    "<|im_end|>\n{{ '' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nPROMPT{% endif %}"
)
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_JSON, _COMMA = "{{ f.arguments | tojson }}", "{{ ', ' if not loop.last }}"
_VALUE = "{{ v if v is string else v | tojson }}"


def _each(argument, between=""):
    separator = f"{{{{ '{between}' if not loop.last }}}}"
    return "{% for k, v in f.arguments.items() %}" + argument + separator + "{% endfor %}"


def template(call, *, opener="", closer="", think="", text="{{ m.content or '' }}", prompt="", macro=""):
    """Each part follows an empty expression, which keeps Jinja from trimming its first newline."""
    parts = {"THINK": think, "TEXT": text, "OPEN": opener, "CALL": call, "CLOSE": closer, "PROMPT": prompt}
    return macro + re.sub("|".join(parts), lambda found: "{{ '' }}" + parts[found[0]], _TURNS)


OWN = {
    "object": template(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _JSON + "}\n</tool_call>\n",
        think=_THINK,
        prompt="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "list": template(
        '{"args": ' + _JSON + ', "tool": "{{ f.name }}", "id": "{{ c.id }}"}' + _COMMA,
        opener="<run>[",
        closer="]</run>",
    ),
    "bare": template(
        '{% if loop.first %}{"name": "{{ f.name }}", "parameters": ' + _JSON + "}{% endif %}",
        text="{{ m.content if not m.tool_calls }}",
    ),
    "header": template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON,
        think="[THINK]{{ m.reasoning_content }}[/THINK]",
    ),
    "tags": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("{{ '' }}<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>\n",
        think=_THINK,
        prompt="<think>\n{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}",
    ),
    "typed": template(
        '<{{ f.name }} n="{{ loop.index }}">'
        + _each('<arg key="{{ k }}" raw="{{ "yes" if v is string else "no" }}">' + _VALUE + "</arg>")
        + "</{{ f.name }}>",
        opener="<actions>",
        closer="</actions>",
        text="{% if m.content %}<say>{{ m.content }}</say>{% endif %}",
    ),
    "nested": template(
        '<invoke name="{{ f.name }}">{{ xml(f.arguments) }}</invoke>',
        macro="{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}<|k|><{{ k }}>{{ xml(x) }}"
        "<|k|></{{ k }}>{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}"
        "<|k|><li>{{ xml(x) }}<|k|></li>{% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
    ),
    "python": template(
        "{{ f.name }}(" + _each("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")" + _COMMA,
        opener="<|python|>[",
        closer="]",
    ),
    "lines": template(
        "{{ f.name }}(" + _each("{{ k }}={{ v | tojson }}", ", ") + ")\n", opener="<calls>", closer="</calls>"
    ),
    "untagged": template("@call {{ f.name }}" + _each("{{ '\\n' }}{{ k }}: {{ v | tojson }}") + "\n@end\n"),
    "flat": template('<call>{"tool": "{{ f.name }}"' + _each(', "{{ k }}": {{ v | tojson }}') + "}</call>"),
    "unescaped": template(
        "{{ f.name }}(" + _each("{{ k }}={{ '\"' ~ v ~ '\"' if v is string else v }}", ", ") + ")" + _COMMA,
        opener="<|calls|>[",
        closer="]<|/calls|>",
    ),
    "quoted": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        think="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
        macro='{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
        "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
    ),
    "harmony": template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        + _JSON
        + "{% endif %}",
        think="<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
        text="{% if not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
    ),
}

# LLAMACORE_TEST_TEMPLATES names a folder with more, such as llama.cpp's.
_FOLDERS = [DATA / "templates", *map(Path, filter(None, [os.environ.get("LLAMACORE_TEST_TEMPLATES")]))]
PUBLISHED = {path.stem: path for folder in _FOLDERS for path in sorted(folder.rglob("*.jinja"))}


def source_of(name):
    return OWN[name] if name in OWN else PUBLISHED[name].read_text(encoding="utf-8")
