"""From a request's options to what its template gets, what it may sample, and how its reply is read."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from llamacore.arguments import integer, switch
from llamacore.text.chat_options import ChatOptions
from llamacore.text.constraints.answer import answer_of
from llamacore.text.constraints.lark import Lark
from llamacore.text.constraints.matcher import Matcher, compile_grammar
from llamacore.text.constraints.reasoning_budget import Phase, ReasoningBudget
from llamacore.text.constraints.relax import naming_fields, relaxed
from llamacore.text.constraints.schema import enforceable
from llamacore.text.replies.detokenizer import Detokenizer
from llamacore.text.replies.format import Format, ReplySpec
from llamacore.text.replies.harmony import Harmony
from llamacore.text.replies.marks import TAG
from llamacore.text.replies.probing import format_of
from llamacore.text.replies.reply import Reply
from llamacore.text.schemas.parts import inlined
from llamacore.text.tokenizer import Tokenizer
from llamacore.text.tools import choose, definitions, schema_of

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message", "limit", "self"}


class ReplyPlan:
    """`continued` is "reasoning" or "answer" if the reply goes on from that part of a message."""

    def __init__(
        self, tokenizer: Tokenizer, options: Mapping[str, Any], *, is_chat: bool, continued: str | None = None
    ) -> None:
        for name in () if is_chat else ChatOptions.__annotations__:
            if options.get(name) not in (None, (), [], {}):
                raise ValueError(
                    f"{name} goes through the chat template, so the prompt must be a list of messages"
                )
        self._tokenizer, self._continued = tokenizer, continued
        self.answer = answer_of(options)
        tools = definitions(options.get("tools"))
        self._functions, self._must_call = choose(tools, options.get("tool_choice"))
        self._tools = {function["name"]: inlined(schema_of(function)) for function in self._functions}
        self._several = switch("parallel_tool_calls", options.get("parallel_tool_calls")) is not False
        self.constrains = bool(self.answer or self._tools)

        self.variables = _variables(options, tokenizer.template_source(tools=bool(self._tools)))
        variable, option = self.variables.pop("enable_thinking", None), options.get("thinking")
        thinking = switch("thinking", variable if option is None else option)
        self._format = self._learned() if is_chat else Format()
        self.can_reason = bool(self._format.unthink or self._format.switch)
        # The user's own grammar has the last word on calls, and also on reasoning if it speaks of that.
        own = self.answer.given if self.answer and self.answer.option == "grammar" else None
        self._own_calls = own is not None
        self._own_reasoning = any(
            tag in (own or "") for tag in re.findall(TAG, self._format.marks(calls=False))
        )
        if self._own_calls and self._must_call:
            raise ValueError("grammar and a tool_choice that requires a call cannot be enforced together")
        if self.answer and self._must_call:
            self.answer = None  # there will be no text for it
        self._set_reasoning(thinking, options.get("reasoning_budget"))
        self.variables["tools"] = tools if self._tools else None
        self.is_read = bool(self._tools or self._format.unthink or self._format.say)
        marks, specials = self._format.marks(calls=True), tokenizer.special_tokens if self.is_read else {}
        hidden = {text: id for text, id in specials.items() if text in marks and not tokenizer.piece(id)}
        self.shown = frozenset(hidden.values()) - tokenizer.end_tokens
        self._controls = tuple(text for text in hidden if text not in repr(self._format.calls))

    def _learned(self) -> Format:
        template = self._tokenizer._template.chosen(tools=bool(self._tools))
        ends = frozenset(self._tokenizer.decode([id], special=True) for id in self._tokenizer.end_tokens)
        learn = partial(format_of, template, json.dumps(self.variables, default=str), ends - {""})
        if not self._tools:
            return learn(None)
        found = learn("own" if template.shows_calls else "generic")
        if found.calls or isinstance(found, Harmony):
            return found
        if not self._must_call:
            raise ValueError(
                "the chat template writes tool calls in a form that llamacore cannot read. "
                "Use tool_choice='required', or another chat_template"
            )
        return learn("generic")

    def _set_reasoning(self, thinking: bool | None, budget: Any) -> None:
        self._budget = None if budget is None else integer("reasoning_budget", budget, 0)
        variable = self._format.switch
        if thinking and not self.can_reason:
            raise ValueError("thinking=True cannot take effect: the chat template has no such switch")
        if self._budget and not self._format.unthink:
            raise ValueError("reasoning_budget cannot take effect: the chat template shows no reasoning")
        if thinking is False and not variable:
            self._budget = 0
        if (
            thinking is None
            and (self.answer or self._must_call)
            and not (self._own_reasoning or self._budget)
        ):
            thinking = False
        self._reasons = thinking is not False
        if variable and thinking is not None:
            self.variables.setdefault(variable, thinking)

    def matcher(self, prompt: list[int]) -> Matcher | ReasoningBudget | None:
        schemas = {"the schema": self.answer.given} if self.answer and self.answer.option == "schema" else {}
        strict = (f["name"] for f in self._functions if self._must_call or f.get("strict"))
        with naming_fields(schemas | {f"the tool {name!r}": self._tools[name] for name in strict}):
            matcher = self._strictest_matcher(prompt) if self.constrains else None
        if self._budget is None or not self._format.unthink:
            return matcher
        text = self._format.cutoff(bool(self._tools))
        ids = self._tokenizer.encode(text, add_special=False)  # SentencePiece puts a space after each tag
        closer = [id for id in ids if " " in text or self._tokenizer.piece(id) != b" "]
        return ReasoningBudget(matcher, self._budget, closer, _Phases(partial(self._readers, prompt)))

    def reply(self, prompt: list[int], seed: int = 0, stops: Sequence[str] = ()) -> Reply:
        read = partial(self._format.read, spec=self._spec(prompt))
        return Reply(read, self._tools, f"{seed} {prompt}" if self._tools else "", stops, self._several)

    def _readers(self, prompt: list[int]) -> tuple[Reply, Detokenizer]:
        return self.reply(prompt), Detokenizer(self._tokenizer, shown=self.shown)

    def _strictest_matcher(self, prompt: list[int]) -> Matcher:
        try:
            return self._matcher(prompt)
        except ValueError:
            if not self._tools or self._must_call:
                raise
        # Where a call is the model's own choice, what cannot be enforced only describes it.
        self._tools |= {
            f["name"]: relaxed(self._tools[f["name"]]) for f in self._functions if not f.get("strict")
        }
        return self._matcher(prompt)

    def _matcher(self, prompt: list[int]) -> Matcher:
        for schema in () if self._own_calls else self._tools.values():
            enforceable(schema)  # for its errors, since the grammar takes it apart
        lark = Lark()
        start = "@answer" if self._own_reasoning else self._format.rule(lark, self._spec(prompt))
        return compile_grammar(
            self._tokenizer, self.shown, lark.text(start), self.answer and self.answer.lark
        )

    def _spec(self, prompt: list[int]) -> ReplySpec:
        end, think = self._tokenizer.decode(prompt[-64:], special=True).rstrip(), self._format.think
        return ReplySpec(
            answer="@answer" if self.answer else None,
            is_json=self.answer is not None and self.answer.option == "schema",
            is_literal=self.answer is not None and not self._own_calls,
            tools={} if self._own_calls else self._tools,
            must_call=self._must_call,
            several=self._several,
            reasons=self._reasons,
            start=self._continued or ("opened" if think and end.endswith(think) else None),
            controls=self._controls,
        )


def _variables(options: Mapping[str, Any], source: str) -> dict[str, Any]:
    variables = options.get("template_variables")
    if not isinstance(variables, Mapping | None) or not all(isinstance(k, str) for k in variables or ()):
        raise TypeError(f"template_variables must be a dict with names as its keys, not {variables!r}")
    for name in variables or ():
        if name in _OWN_VARIABLES:
            raise ValueError(f"template_variables cannot set {name!r}")
        if name not in source and name != "enable_thinking":
            raise ValueError(f"{name} cannot take effect: the chat template has no such variable")
    return dict(variables or {})


class _Phases:
    """Tells where a growing reply stands, and reads each of its tokens once."""

    def __init__(self, readers: Callable[[], tuple[Reply, Detokenizer]]) -> None:
        self._readers = readers
        self._state: tuple[list[int], Reply, Detokenizer] | None = None

    def __call__(self, sampled: Sequence[int]) -> Phase:
        state, self._state = self._state, None  # an interrupt must not leave a reader half fed
        if state is None or state[0] != sampled[: len(state[0])]:
            state = [], *self._readers()
        known, reply, text = state
        reply.push("".join(map(text.push, sampled[len(known) :])), last=False, whole=False)
        self._state = list(sampled), reply, text
        if not reply.is_thinking:
            return "after" if reply.said or reply.thought or reply.calls else "before"
        is_unsure = reply.text[reply.at :].strip() or reply.held is not None or text.within_character
        return "unsure" if is_unsure else "reasoning"
