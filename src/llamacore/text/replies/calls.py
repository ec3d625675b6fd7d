"""A run of tool calls: how it is read, and the same as a grammar."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from llamacore.text.constraints.lark import ANY, Lark, either
from llamacore.text.constraints.shapes import is_divisible, record_of
from llamacore.text.replies.arguments import Tagged, exits_rule
from llamacore.text.replies.marks import LAST, NAME, apart, ending_rule, mark_rule
from llamacore.text.replies.reader import Parsing
from llamacore.text.replies.reply import Reply
from llamacore.text.replies.values import object_rule

# After a call's first tag, this shows that the text only speaks of the tag.
_PROSE = r"[`'\x22.,;:)]| [^\s{<\[]"


class Calls(NamedTuple):
    """Each kind of mark has the template's own spelling first, and then any that models also write."""

    first: tuple[str, ...]  # before the first call's arguments, where the answer starts with them
    after_text: tuple[str, ...]  # the same, after text or an earlier run
    next: tuple[str, ...]  # between the arguments of two calls
    last: tuple[str, ...]  # after those of the last
    trigger: str  # the start of `after_text` from which a call is enforced; without one, all of it
    tagged: Tagged | None  # None if the arguments are a JSON object

    def read(self, reply: Reply, marks: Iterable[str]) -> Parsing[bool]:
        """Whether one of the marks came next, and so a run was read."""
        heads, start, count = named(marks, reply.tools), reply.at, len(reply.calls)
        while head := (yield from reply.match(*heads)):
            if len(reply.calls) == count and self._is_bare(head) and (yield from _at_prose(reply)):
                reply.at = start
                return False
            if not (name := heads[head] or (yield from self._name(reply))):
                reply.at = len(reply.text) if reply.starved else start
                return reply.starved
            heads = named((mark.replace(LAST, name) for mark in self.next), reply.tools)
            last = sorted((mark.replace(LAST, name) for mark in self.last), key=len, reverse=True)
            reply.open_call(name)
            if self.tagged and not (yield from reply.match("{", peek=True)):
                yield from self.tagged.read(reply, reply.tools[name], reply.tools[name], [*heads, *last])
            else:
                yield from reply.json(reply.add_arguments)
            reply.close_call()
            is_cut, start = reply.starved, reply.at
            mark = yield from reply.match(*heads, *last)
            if is_cut or (reply.starved and not mark) or (mark in heads and not reply.several):
                yield from reply.until()
            elif mark in heads:
                reply.at = start
                continue
            return True
        return False

    def _is_bare(self, head: str) -> bool:
        """Whether it is a call's inner tag, without the outer one."""
        return bool(self.trigger) and not head.startswith(self.trigger) and head.endswith(">")

    def _name(self, reply: Reply) -> Parsing[str | None]:
        """Of a call that has it after its arguments."""
        start = reply.at
        yield from reply.json()
        marks = [mark for mark in self.next + self.last if LAST in mark]
        tails = {mark.replace(LAST, name): name for mark in marks for name in reply.tools}
        tail = yield from reply.match(*tails)
        reply.at = start
        return tails.get(tail or "")

    def rules(self, lark: Lark, tools: Mapping[str, Any], several: bool) -> dict[str, str]:
        """For each tool, the rest of a run from its arguments on."""

        # Within an unescaped string, the start of a second call cannot be barred. The reader drops that call.
        several |= bool(self.tagged and self.tagged.quote)

        def rest(name: str) -> str:
            following = [mark.replace(LAST, name) for mark in _own_order(self.next, LAST) if several]
            exits = (
                *((apart(mark, each), rules[each]) for mark in following for each in tools),
                *((mark.replace(LAST, name), "") for mark in _own_order(self.last, LAST)),
            )
            schema = tools[name]
            if self.tagged and (record := record_of(schema)) and is_divisible(schema):
                return self.tagged.rule(lark, record, schema, exits)
            return f"{object_rule(lark, schema)} {exits_rule(lark, exits)}"

        rules = {name: lark.define(("call", name), partial(rest, name)) for name in tools}
        return rules

    def run_rule(self, lark: Lark, marks: tuple[str, ...], rules: Mapping[str, str], lead: str) -> str:
        """What `lead` matches, and then a run that opens with one of the marks."""
        runs = []
        for mark in _own_order(marks, NAME):
            start = self.trigger if self.trigger and mark.startswith(self.trigger) else mark
            for name, rule in rules.items():
                rest = mark_rule(lark, apart(mark[len(start) :], name))
                runs.append(f"{ending_rule(lark, lead, start.replace(NAME, name))} {rest} {rule}")
        return lark.rule(either(runs))

    def mention_rule(self, lark: Lark, tools: Iterable[str]) -> list[str]:
        """Text up to a first tag that starts no call, if that can be told."""
        if not self.trigger or any(
            re.match(_PROSE, mark.removeprefix(self.trigger)) for mark in self.after_text
        ):
            return []
        tags = [self.trigger, *filter(self._is_bare, named(self.after_text, tools))]
        return [f"{ending_rule(lark, ANY, tag)} /{_PROSE}/" for tag in tags]


def _at_prose(reply: Reply) -> Parsing[bool]:
    start = reply.at
    following = yield from reply.run(r" ?\S?")
    reply.at = start
    return bool(re.match(_PROSE, following))


def named(marks: Iterable[str], tools: Iterable[str]) -> dict[str, str | None]:
    """The marks for each tool, the longest first, since one name may start another."""
    filled = {mark.replace(NAME, name): name if NAME in mark else None for mark in marks for name in tools}
    return dict(sorted(filled.items(), key=lambda item: -len(item[0])))


def _own_order(marks: tuple[str, ...], hole: str) -> list[str]:
    """Those that have the name on the same side of the arguments as the template has."""
    return [mark for mark in marks if (hole in mark) == (hole in marks[0])]
