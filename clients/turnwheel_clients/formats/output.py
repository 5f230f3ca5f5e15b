"""How a model is asked for a typed answer: by an enforced schema, by instructions, or both."""

from __future__ import annotations

import re

from attrs import evolve, frozen

from turnwheel import ModelRequest, ModelResponse
from turnwheel_clients.formats import schemas
from turnwheel_clients.formats.models import Traits
from turnwheel_clients.formats.schemas import Json

# OpenAI's formats enforce only objects, so a list or a union is asked for in this field of one.
_FIELD = "final_answer"
_OPENING = re.compile(rf'\s*\{{\s*"{_FIELD}"\s*:\s*(?=\S)')
_MAX_OPENING_CHARS = 64


@frozen
class Output:
    """The schema that the provider enforces, if any, and the instructions that go with it."""

    instructions: str
    schema: Json | None = None
    strict: bool = False
    is_wrapped: bool = False

    def named(self) -> Json:
        return {"name": "output", "schema": self.schema, "strict": self.strict}

    def unwrapped(self, response: ModelResponse) -> ModelResponse:
        """The response with the answer that was asked for, without any wrapper around it."""
        message = response.message
        if not (self.is_wrapped and (opening := _OPENING.match(message.content))):
            return response
        answer = _without_last_brace(message.content[opening.end() :])
        return evolve(response, message=evolve(message, content=answer))


def with_schema(instructions: str, schema: Json | None) -> str:
    """Instructions that show the schema, for a provider that will not show it to the model."""
    if schema is None:
        return instructions
    demand = f"Give your final answer as JSON alone, in this schema: {schemas.as_text(schema)}"
    return f"{instructions}\n\n{demand}".lstrip()


def unenforced(request: ModelRequest) -> Output:
    return Output(with_schema(request.instructions, request.output_schema))


def as_object(request: ModelRequest) -> Output:
    """The schema with an object at its root, and otherwise as it is."""
    if request.output_schema is None:
        return unenforced(request)
    schema = schemas.with_plain_root(request.output_schema)
    if schemas.is_object(schema):
        return Output(request.instructions, schema)
    wrapper = schemas.wrapped(schema, _FIELD)
    return (
        Output(request.instructions, wrapper, is_wrapped=True) if wrapper else unenforced(request)
    )


def enforced(request: ModelRequest, traits: Traits) -> Output:
    """What OpenAI's formats can enforce for a model."""
    output = as_object(request)
    if output.schema is None:
        return output
    schema: Json | None = output.schema
    if request.tools and not traits.enforces_schema_with_tools:
        schema = None
    elif traits.family == "claude":
        schema = schemas.anthropic_schema(output.schema)
    elif traits.family == "gemini":
        schema = None if schemas.is_recursive(output.schema) else schemas.inlined(output.schema)
    if schema is None:
        return unenforced(request)
    strict = schemas.openai_schema(schema)
    return Output(output.instructions, strict or schema, bool(strict), output.is_wrapped)


def _without_last_brace(text: str) -> str:
    return text.rstrip().removesuffix("}").rstrip()


class Unwrapper:
    """Does to the fragments of a streamed answer what `Output.unwrapped` does to the whole."""

    def __init__(self) -> None:
        self._held = ""
        self._is_wrapped: bool | None = None

    def feed(self, fragment: str) -> str:
        text, self._held = self._held + fragment, ""
        if self._is_wrapped is None:
            if opening := _OPENING.match(text):
                self._is_wrapped, text = True, text[opening.end() :]
            elif len(text) < _MAX_OPENING_CHARS:
                self._held = text
                return ""
            else:
                self._is_wrapped = False
        if not self._is_wrapped:
            return text
        # The last brace so far may turn out to be the wrapper's own.
        sure = _without_last_brace(text)
        self._held = text[len(sure) :]
        return sure

    def finish(self) -> str:
        return "" if self._is_wrapped else self._held
