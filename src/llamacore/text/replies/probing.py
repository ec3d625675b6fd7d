"""Learns a template's reply format, by having it write probe conversations and comparing them."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate, takewhile
from typing import Any

from llamacore.text.replies.arguments import Form, Tagged
from llamacore.text.replies.calls import Calls
from llamacore.text.replies.format import Format, ReplySpec
from llamacore.text.replies.harmony import Harmony
from llamacore.text.replies.marks import ID, KEY, LAST, NAME, TAG, atoms
from llamacore.text.replies.reply import Reply
from llamacore.text.replies.values import Notation
from llamacore.text.templates.probes import UnusableTemplateError, tool
from llamacore.text.templates.template import Template
from llamacore.text.tokenizers.vocabulary import END_SPELLINGS

_ASK, _THOUGHT, _TEXT, _ID = "ProbeAsk", "ProbeThought", "ProbeText", "ProbeId0"
_F, _G, _A, _B, _WORD = "probe_f", "probe_g", "probe_a", "probe_b", "ProbeWord"
_HARD = "x \"y\", 'z'\n<i>&amp;</i> \\n é"
_VALUES = {"integer": 731, "number": 7.25, "boolean": True, "array": [_WORD], "object": {_B: _WORD}}
_SPELLED = rf'(731|7\.25|(?:[Tt]rue|None|null)(?!["\w])|[\[{{][^\[{{]*{_WORD}[^\]}}]*[\]}}])'  # any of those
# For templates that take reasoning out of the history, or have no place for it that a probe would reach.
_CLOSING_TAG = re.compile(r"[<\[]/[\w:|]*(think|thinking|thought)[>\]]", re.IGNORECASE)
_PAIRS = (("<|inner_prefix|>", "<|inner_suffix|>"), ("<|channel>thought", "<channel|>"))
_END_TAG = r"(?i:<[^<>]*(?:eos|end.of.(?:turn|sentence))[^<>]*>)"  # in case the vocabulary does not tell
_GENERIC = f'<tool_call>\n{{"name": "{NAME}", "arguments": ', "}\n</tool_call>"


@lru_cache(32)
def format_of(template: Template, variables: str, end_tokens: frozenset[str], calls: str | None) -> Format:
    """`variables` is JSON. `calls` asks for the template's "own", for "generic" ones, or for none.

    Its `calls` is None if the template's own cannot be read back.
    """
    probes = _Probes(template, json.loads(variables), end_tokens | END_SPELLINGS, has_tools=bool(calls))
    frame = probes.frame()
    if frame.say.endswith(Harmony.say):
        return Harmony(switch=frame.switch, several=bool(calls) and _G in probes.turn((_F, {}), (_G, {})))
    if calls != "own":
        return _with_calls(frame, _GENERIC[0], [], [_GENERIC[1]], "", None) if calls else frame
    try:
        learned = probes.calls(frame)
    except UnusableTemplateError:
        raise
    except (ValueError, LookupError):  # a text was not where it should be
        return frame
    return learned if probes.reads_back(learned) else frame


class _Probes:
    def __init__(self, template: Template, variables: Any, ends: frozenset[str], *, has_tools: bool) -> None:
        self._template, self._variables, self._tools = template, variables, [tool()] * has_tools
        self._end = re.compile("|".join([*map(re.escape, ends), _END_TAG]))
        self._start = self._ending = ""  # what the prompt has of each turn, and what follows each
        self._marks = ("", "")  # around reasoning

    def turn(self, *calls: tuple[str, Any], text: str = "", thought: str = "", **switch: Any) -> str:
        """The prompt from the question on, with a reply if one is given. Empty if the template fails."""
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        made = [{"id": f"{_ID}{i}", "type": "function", "function": each} for i, each in enumerate(functions)]
        parts = {key: each for key, each in (("reasoning_content", thought), ("tool_calls", made)) if each}
        reply = [{"role": "assistant", "content": text or None, **parts}] * bool(calls or text)
        variables = {**self._variables, **switch, "add_generation_prompt": not reply}
        try:
            prompt = self._template.render(
                [{"role": "user", "content": _ASK}, *reply], self._tools, **variables
            )
        except UnusableTemplateError:
            raise
        except ValueError:
            return ""
        return prompt.rpartition(_ASK)[2]

    def written(self, *calls: tuple[str, Any], text: str = "") -> str:
        """A reply as the model would write it, without reasoning."""
        body = self.turn(*calls, text=text)
        body = body[len(_prefix(self._start, body)) :].lstrip()
        for mark in self._marks:
            body = body.removeprefix(mark.strip()).lstrip()
        return self._until_end(body.rstrip().removesuffix(self._ending))

    def _until_end(self, text: str) -> str:
        return self._end.split(text)[0].rstrip()

    def frame(self) -> Format:
        """The marks of reasoning and text."""
        source = self._template.source
        switch = "enable_thinking" if "enable_thinking" in source else None
        if not switch and "thinking" in source and self.turn(thinking=True) != self.turn(thinking=False):
            switch = "thinking"
        on: dict[str, Any] = {switch: True} if switch else {}
        off: dict[str, Any] = dict.fromkeys(on, False)
        prompt, plain = self.turn(**on), self.turn(text=_TEXT, **on)
        if _TEXT not in plain:
            return Format(*self._thinking("", "", "", ""), switch=switch)
        may_reason = re.search("reason|think", source)
        thought = self.turn(text=_TEXT, thought=_THOUGHT, **on) if may_reason else ""
        has_calls = (may_reason or self._tools) and self._template.shows_calls
        called = self.turn((_F, {_A: _WORD}), thought=_THOUGHT, **on) if has_calls else ""
        turns = [each for each in (plain, thought, called) if _TEXT in each or _WORD in each]
        self._start = header = _prefix(*turns).partition("Probe")[0]
        if re.search(TAG, header) and not prompt.endswith(header[len(shared := _prefix(header, prompt)) :]):
            self._start = shared  # the model writes the rest of it
        if switch and prompt.startswith(self._start):
            self._start = _prefix(self._start, self.turn(**off)) or self._start
        self._ending = _suffix(*(re.split(r"Probe\w+", each)[-1].rstrip() for each in turns))
        say, _, ending = plain.removeprefix(self._start).partition(_TEXT)
        self._marks = self._thinking(prompt, say, thought, called)
        for mark in filter(None, map(str.strip, self._marks)):
            say = say.split(mark, 1)[-1]
        endings = tuple(filter(None, map(self._until_end, (ending, self._ending))))
        return Format(*self._marks, say if say.strip() else "", endings, switch=switch)

    def _thinking(self, prompt: str, say: str, thought: str, called: str) -> tuple[str, str]:
        before, shown, after = (thought if _THOUGHT in thought else called).partition(_THOUGHT)
        closer = after.partition(_TEXT)[0]
        if _TEXT not in after:  # it shows reasoning only before a call
            closer = "".join(re.findall(rf"^\s*(?:{TAG})\s*", after))
        elif closer.strip() not in say:
            closer = closer.removesuffix(say)
        elif _THOUGHT in called:
            closer = _prefix(closer, called.partition(_THOUGHT)[2])
        opened = prompt.removeprefix(self._start).partition(closer.strip() or _TEXT)[0]
        opener = before.removeprefix(self._start).strip() or opened.strip()
        if not opener and closer.strip() in say + called and (tags := list(re.finditer(TAG, before))):
            opener = before[tags[-1].start() :]  # every turn opens with it
        if shown and opener and closer.strip():
            return opener.strip(), closer
        if found := _CLOSING_TAG.search(self._template.source):
            return found[0].replace("/", "", 1), f"\n{found[0]}\n\n" if found[0][0] == "<" else found[0]
        return next((pair for pair in _PAIRS if pair[1] in self._template.source), ("", ""))

    def calls(self, frame: Format) -> Format:
        one, two = self.written((_F, {_A: _WORD})), self.written((_F, {_A: _WORD}), (_G, {_A: _WORD}))
        arguments = re.compile(rf'\{{\s*"{_A}"\s*:\s*"{_WORD}"\s*\}}')
        tagged = None
        if not arguments.search(one):
            tagged, member = self._tagged(one)
            arguments = re.compile(re.escape(member))

        def marks(text: str) -> list[str]:
            """Those around each call's arguments, with holes."""
            parts = arguments.split(re.sub(rf"{_ID}\d|(?<![\w.])\d+\b", ID, text))
            holes = [(NAME, NAME), (LAST, NAME), (LAST, LAST)]
            return [part.replace(_F, f).replace(_G, g) for part, (f, g) in zip(parts, holes, strict=False)]

        first, last = marks(one)
        _, *between, last_of_two = marks(two) if _G in two else (first, last)
        spoken, _, rest = self.written((_F, {_A: _WORD}), text=_TEXT).partition(_TEXT)
        frame = replace(frame, strays=(spoken,)) if _WORD in rest else frame
        return _with_calls(
            frame, first, between, [last_of_two, last], marks(rest)[0] * (_WORD in rest), tagged
        )

    def _tagged(self, one: str) -> tuple[Tagged, str]:
        """The arguments' syntax, and how it writes those of the first probe."""
        empty = self.written((_F, {}))
        typed = {kind: self.written((_F, {_A: value})) for kind, value in {**_VALUES, "null": None}.items()}
        tail = _suffix(empty, one, typed["integer"])
        head = _prefix(empty.removesuffix(tail), one)

        def member(**arguments: Any) -> str:
            return self.written((_F, arguments)).removeprefix(head).removesuffix(tail)

        word = one.removeprefix(head).removesuffix(tail)
        between = member(**{_A: _WORD, _B: _WORD}).removeprefix(word).removesuffix(word.replace(_A, _B))
        members = {kind: text.removeprefix(head).removesuffix(tail) for kind, text in typed.items()}
        quote = re.search(rf"\[\s*([\"']|{TAG}){_WORD}\1\s*\]", members["array"])
        if item := None if quote else re.findall(rf"(\w+)\W*{_WORD}", members["array"])[0]:
            members |= dict.fromkeys(("array", "object"), members["integer"])
        found = [(kind, re.split(_SPELLED, text)) for kind, text in members.items()]
        if _HARD in (hard := member(**{_A: _HARD})):  # or else it escapes strings, as the notation does
            found += [("string", word.split(_WORD)), ("string", hard.split(_HARD))]
        kinds: dict[tuple[str, str], set[str]] = {}
        for kind, parts in (each for each in found if len(each[1]) > 1):
            kinds.setdefault((parts[0].replace(_A, KEY), parts[-1].replace(_A, KEY)), set()).add(kind)
        opener = "".join(_shared([before for before, _ in kinds])).rstrip()
        marks = sorted(kinds, key=lambda pair: -len(pair[0]))
        forms = tuple(Form(a.removeprefix(opener), b, frozenset(kinds[a, b])) for a, b in marks)
        notation = Notation(quote[1] if quote and len(quote[1]) > 1 else "'")
        return Tagged(opener, forms, between, notation, item), word

    def reads_back(self, learned: Format) -> bool:
        values = {"string": _HARD, **_VALUES}
        schema = {"type": "object", "properties": {f"an_{kind}": {"type": kind} for kind in values}}
        calls = [(_F, {f"an_{kind}": value for kind, value in values.items()}), (_G, {})]
        if _G not in (text := self.written(*calls)):
            text = self.written(*(calls := calls[:1]))
        reply = Reply(partial(learned.read, spec=ReplySpec()), {_F: schema, _G: schema})
        reply.push(text, last=True, whole=True)
        return not reply.said and [(call.name, call.arguments) for call in reply.calls] == calls


def _with_calls(
    frame: Format, first: str, between: list[str], lasts: list[str], after_text: str, tagged: Tagged | None
) -> Format:
    """Adds the other spellings that models use, and the point from which a call is enforced."""
    last, is_bare = lasts[0], not re.search(TAG, first) and first.startswith(("{", "["))
    if between and between[0].startswith(last) and between[0].endswith(first):  # each call is a run
        after_text, between = after_text or between[0].removeprefix(last), []
    stands_alone = re.match(TAG, first) or not (after_text or is_bare)
    firsts, again = [first], [*filter(None, [first if stands_alone else "", after_text.lstrip()])]
    trigger = _trigger(again[0], frame) if again else ""
    if not again and '"name"' in first:  # as Llama 3's models also write it
        typed, trigger = '"type": "function", ', "<|python_tag|>"
        firsts += [first.replace('"name"', typed + '"name"'), first.replace('", ', f'", {typed}', 1)]
        firsts += [trigger + each for each in firsts]
    elif inner := re.fullmatch(rf"(?:{TAG})\s*(<[^<>]*{NAME}[^<>]*>\s*)", first):  # without its outer tags
        lasts.append(re.sub(rf"\s*(?:{TAG})$", "", last))
        between.append(f"{lasts[-1]}\n{inner[1]}")
        again.append(inner[1])
    elif not between and (keys := re.fullmatch(rf'(.*\{{\s*)("\w+": "{NAME}"), ("\w+": )', first, re.DOTALL)):
        lasts.append(f", {keys[2].replace(NAME, LAST)}{last}")  # with the name after the arguments
        again.append(keys[1] + keys[3])

    def spellings(marks: list[str]) -> tuple[str, ...]:
        without_ids = [re.sub(rf'\[\w+\]{ID}|, *"\w+": *"{ID}"(?=\s*\}})', "", each) for each in marks]
        return tuple(dict.fromkeys(marks + without_ids))

    firsts += again * (again[:1] == [first])
    calls = Calls(spellings(firsts), spellings(again), spellings(between), spellings(lasts), trigger, tagged)
    return replace(frame, calls=calls, strays=(*frame.strays, *re.findall(TAG, last)[-1:]))


def _trigger(mark: str, frame: Format) -> str:
    """Its shortest start that holds a tag and starts no other mark."""
    known = re.split(f"[{NAME}{ID}]", mark)[0]
    others = (frame.think, frame.unthink.strip(), frame.say, *frame.endings)
    for start in map(str.rstrip, accumulate(atoms(known))):
        has_tag = re.search(TAG, start) or (start == known and re.search(r"<\w", start))
        if has_tag and not any(other.startswith(start) for other in others):
            return start
    return known if mark.endswith(NAME) else ""  # nothing would tell that the name is whole


def _shared(sequences: Sequence[Sequence[str]]) -> list[str]:
    """The start that they have in common."""
    return [each[0] for each in takewhile(lambda each: len({*each}) == 1, zip(*sequences, strict=False))]


def _prefix(*texts: str) -> str:
    return "".join(_shared([atoms(text) for text in texts]))


def _suffix(*texts: str) -> str:
    return "".join(reversed(_shared([atoms(text)[::-1] for text in texts])))
