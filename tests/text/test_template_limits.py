"""Templates that loop or grow without end."""

import json

import pytest
from scripts import script
from vocabularies import DATA, spm

from llamacore.text.tokenizer import Tokenizer

BIG = "{% set big = 'ab' * 500000 %}{% set ns = namespace(x=big) %}"
RUNAWAYS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) if not big %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f(big) }}",
    "{% set x %}{% for a in range(99999) %}{{ big }}{% endfor %}{% endset %}",
    "{% for a in range(99999) %}" + "a" * 100 + "{% endfor %}",
    *(
        "{% for a in range(999) %}{% set ns.x = " + step + " %}{% endfor %}{{ ns }}{{ ns.x }}"
        for step in ["ns.x + ns.x", "ns.x ~ ns.x", "[ns.x, ns.x]", "dict(a=ns.x, b=ns.x)", "ns.x | tojson"]
    ),
    "{% set ns.x = [] %}{% for a in range(999) %}{{ ns.x.append(ns.x) }}{% endfor %}",
    "{% set ns.x = 9 %}{% for a in range(999) %}{% set ns.x = ns.x * ns.x %}{% endfor %}",
    *(
        "{{ " + expression + " }}"
        for expression in [
            "'a' * 10**10",
            "[1] * 10**10",
            "9 ** (9 ** 9)",
            "'a'.ljust(10**10)",
            "'a' | center(width=9999999999)",
            "'%9999999999d' % 1",
            "'%*d' | format(10**10, 1)",
            "'{:9999999999}'.format(1)",
            "'{:{}}'.format(1, 10**10)",
            "'{:{}{}}'.format(1, 99999, 99999)",
            "'{a:.{b[0]}f}'.format_map({'a': 1.0, 'b': [2 * 10**9]})",
            "'%.*f' % (2 * 10**9, 1.0)",
            "'%((a))9999999999d' % {'(a)': 1}",
            "'%9999999999d'.encode() % 1",
            "('%(a)s' * 9999) % {'a': big}",
            "('{0!r}' * 9999).format(big)",
            "('{0}' * 9999).format(big)",
            "big.replace('a', big)",
            "big | replace(old='a', new=big)",
            "big.join(big)",
            "big | join(big)",
            "[[1]] | tojson(indent=10**10)",
            "[1] | batch(10**10, 0) | list",
            "range(99999) | map('replace', '1', big) | list",
            "([[1]] * 500000) | sum(start=[])",
            "1.5 | round(10**10, 'ceil')",
            "lipsum(10**9)",
        ]
    ),
    "{{ 1 }}" * 30_000,
]


def test_each_is_refused_under_a_memory_cap(tiny_file):
    code = """
        import json, resource
        from llamacore import Tokenizer
        Tokenizer.load(path).prepare()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        for template in json.load(open(sys.argv[2])):
            try:
                Tokenizer.load(path, chat_template=template).render([{"role": "user", "content": "a"}])
                print("ran:", template[60:160])
            except ValueError as error:
                if isinstance(error.__cause__, MemoryError):
                    print("ran out:", template[60:160])
        """
    (listing := tiny_file.with_name("templates.json")).write_text(
        json.dumps([BIG + each for each in RUNAWAYS])
    )
    assert script(code, tiny_file, listing) == ""


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("'{}: {}'.format('a', 123456789)", "a: 123456789"),
        ("'Year 20245 %s' % 'x'", "Year 20245 x"),
        ("'%d%% * %*d' | format(5, 3, 1)", "5% *   1"),
        ("'%(a)s 100000' % {'a': 1}", "1 100000"),
        ("'{a:>{b}} {{123456}}'.format(a=1, b=3)", "  1 {123456}"),
        ("'{a}: {a}'.format_map({'a': 1})", "1: 1"),
    ],
)
def test_ordinary_formatting_is_allowed(expression, text):
    tokenizer = Tokenizer(spm(), chat_template="{{ " + expression + " }}")
    assert tokenizer.render([{"role": "user", "content": "a"}]) == text


def test_long_conversations_are_within_the_limits():
    messages = [{"role": role, "content": "word " * 400} for role in ("user", "assistant") * 300][:-1]
    copying = (
        "{% set ns = namespace(x='') %}{% for m in messages %}{% set ns.x = ns.x + m.content %}{% endfor %}"
    )
    for source in [copying + "{{ ns.x }}", *(file.read_text() for file in DATA.glob("templates/*.jinja"))]:
        assert Tokenizer(spm(), chat_template=source).render(messages).count("word") == 599 * 400
