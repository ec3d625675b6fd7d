"""From a request's options to what its template gets, what it may sample, and how its reply is read."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from llamacore.text.constraints.answer import answer_of
from llamacore.text.constraints.lark import Lark
from llamacore.text.constraints.matcher import Matcher, compile_grammar
from llamacore.text.constraints.relax import relaxed
from llamacore.text.replies.format import ReplySpec
from llamacore.text.replies.formats import asks_for_unknown_calls, format_of
from llamacore.text.replies.reply import Reply
from llamacore.text.tokenizer import Tokenizer
from llamacore.text.tools import choose, definitions, schema_of

CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "thinking", "template_variables")
OPTIONS = ("schema", "regex", "grammar", *CHAT_OPTIONS)

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message", "limit", "self"}


class ReplyPlan:
    def __init__(
        self, tokenizer: Tokenizer, options: Mapping[str, Any], *, is_chat: bool, continued: str | None = None
    ) -> None:
        for name in () if is_chat else CHAT_OPTIONS:
            if options.get(name) not in (None, (), []):
                raise ValueError(
                    f"{name} goes through the chat template, so the prompt must be a list of messages"
                )
        self._tokenizer, self._is_chat, self._continued = tokenizer, is_chat, continued
        self.answer = answer_of(options)
        tools = definitions(options.get("tools"))
        self._functions, self._must_call = choose(tools, options.get("tool_choice"))
        self._tools = {function["name"]: schema_of(function) for function in self._functions}
        self._several = _switch(options, "parallel_tool_calls") is not False
        self.constrains = bool(self.answer or self._tools)

        source = tokenizer.template_source(tools=bool(self._tools))
        self._format = format_of(source)
        if self._tools and not self._must_call and asks_for_unknown_calls(source):
            raise ValueError(
                "the chat template asks for tool calls in a form that llamacore cannot read. "
                "Use tool_choice='required', or another chat_template"
            )
        marks = self._format.reasoning_marks
        # The user's own grammar has the last word on calls, and also on reasoning if it speaks of that.
        own = self.answer.given if self.answer and self.answer.option == "grammar" else None
        self._own_calls, self._own_reasoning = own is not None, any(mark in (own or "") for mark in marks)
        if self._own_calls and self._must_call:
            raise ValueError("grammar and a tool_choice that requires a call cannot be enforced together")
        if self.answer and self._must_call:
            self.answer = None  # there will be no text for it
        self.variables = self._variables(options, source) | {"tools": tools if self._tools else None}
        shown = marks + self._format.call_marks if self.constrains else marks if is_chat else ()
        ids = {tokenizer.special_tokens[mark] for mark in shown if mark in tokenizer.special_tokens}
        self.shown = frozenset(token for token in ids - tokenizer.end_tokens if not tokenizer.piece(token))

    def _variables(self, options: Mapping[str, Any], source: str) -> dict[str, Any]:
        variables = options.get("template_variables")
        if not isinstance(variables, Mapping | None) or not all(isinstance(k, str) for k in variables or ()):
            raise TypeError(f"template_variables must be a dict with names as its keys, not {variables!r}")
        variables = dict(variables or {})
        for name in variables.keys() & _OWN_VARIABLES:
            raise ValueError(f"template_variables cannot set {name!r}")
        thinking = _switch({"thinking": variables.pop("enable_thinking", None)}, "thinking")
        if options.get("thinking") is not None:
            thinking = _switch(options, "thinking")
        self._reasons = thinking
        for name in (name for name in variables if name not in source):
            raise ValueError(f"{name} cannot take effect: the chat template has no such variable")
        if self._reasons is None and (self.answer or self._must_call) and not self._own_reasoning:
            self._reasons = False
        if "enable_thinking" in source and self._reasons is not None:
            variables["enable_thinking"] = self._reasons
        elif thinking is not None and thinking != bool(self._format.reasoning_marks):
            raise ValueError(f"thinking={thinking} cannot take effect: the chat template has no such switch")
        return variables

    def matcher(self, prompt: list[int]) -> Matcher | None:
        if not self.constrains:
            return None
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

    def reply(self, prompt: list[int], seed: int) -> Reply | None:
        """None if all of the reply is text."""
        if not self._is_chat or not (self._tools or self._format.reasoning_marks):
            return None
        read = partial(self._format.read, opened=self._is_opened(prompt))
        salt = f"{seed} {prompt}" if self._tools else ""
        return Reply(read, self._tools, salt, has_answer=bool(self.answer) and not self._own_calls)

    def _matcher(self, prompt: list[int]) -> Matcher:
        lark, start = Lark(), "@answer"
        if self._is_chat and not self._own_reasoning:
            spec = ReplySpec(
                answer=start if self.answer else None,
                is_json=self.answer is not None and self.answer.option == "schema",
                tools={} if self._own_calls else self._tools,
                must_call=self._must_call,
                several=self._several,
                reasons=self._reasons is not False,
                opened=self._is_opened(prompt),
            )
            start = self._format.rule(lark, spec)
        return compile_grammar(
            self._tokenizer, self.shown, lark.text(start), self.answer and self.answer.lark
        )

    def _is_opened(self, prompt: list[int]) -> bool:
        if self._continued:
            return self._continued == "reasoning"
        marks, end = self._format.thinking, prompt[-24:]
        return marks is not None and self._tokenizer.decode(end, special=True).rstrip().endswith(marks.opener)


def _switch(options: Mapping[str, Any], name: str) -> bool | None:
    if not isinstance(value := options.get(name), bool | None):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value
