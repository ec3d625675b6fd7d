"""Structured output: the schema that constrains a reply, and the parser that reads it."""

import json
from collections.abc import Mapping
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.messages import BaseMessage
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.utils.function_calling import convert_to_json_schema
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel


def json_schema(schema: Any) -> dict[str, Any]:
    """Of anything that LangChain takes as a schema."""
    if isinstance(schema, Mapping):
        if "name" not in schema and "function" not in schema:
            return dict(schema)
        if "schema" in schema:
            return dict(schema["schema"])
    elif is_pydantic(schema):
        return dict(schema.model_json_schema())
    return {"additionalProperties": False} | convert_to_json_schema(schema)


def is_pydantic(schema: Any) -> bool:
    return isinstance(schema, type) and issubclass(schema, BaseModel)


def demanded_schema(response_format: Any) -> dict[str, Any] | None:
    """Of OpenAI's `response_format`, which LangChain's agents bind."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": schema}:
            return json_schema(schema.get("schema", schema))
    return json_schema(response_format)


class ReplyParser(JsonOutputParser):
    """LangChain's own parsers would close a reply that was cut short, and pass it off as whole."""

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        reply = result[0]
        assert isinstance(reply, ChatGeneration)
        ending = reply.message.response_metadata.get("finish_reason")
        if calls := getattr(reply.message, "tool_calls", None):  # the method "function_calling"
            result = [Generation(text=json.dumps(calls[0]["args"]))]
        elif ending == "length":
            fault = "the reply was cut short. Raise max_tokens, or make room in the context"
            raise OutputParserException(fault, llm_output=reply.text)
        parser = (
            PydanticOutputParser(pydantic_object=self.pydantic_object)
            if self.pydantic_object
            else JsonOutputParser()
        )
        return parser.parse_result(result, partial=partial and not ending)

    def with_raw(self, message: BaseMessage) -> dict[str, Any]:
        try:
            return {"raw": message, "parsed": self.invoke(message), "parsing_error": None}
        except OutputParserException as error:
            return {"raw": message, "parsed": None, "parsing_error": error}


def parser_for(schema: Any) -> ReplyParser:
    return ReplyParser(
        pydantic_object=schema if isinstance(schema, type) and is_basemodel_subclass(schema) else None
    )
