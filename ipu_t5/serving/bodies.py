"""The bodies of requests: OpenAI's, Cohere's and Jina's, with this library's own options beside theirs."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from ipu_t5.core.errors import UserError
from ipu_t5.decoding.options import CONSTRAINTS, DEFAULT_OPTIONS
from ipu_t5.serving.completions import Completion
from ipu_t5.serving.limits import Limits

_MAX_BEAMS = 16
# Bodies are checked in the event loop, and all requests wait for that. So lists stop at their first error.
_MAX_KEYS = 256  # In an object, other than a schema.
_MAX_MESSAGES = 64  # And parts in one.

# OpenAI's parameters that we lack, with the value that asks for nothing. Some clients always send those.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), 0),
    **dict.fromkeys(("echo", "logprobs", "store", "include_obfuscation"), False),
    **{"best_of": 1, "logit_bias": {}, "suffix": "", "tools": [], "tool_choice": "none", "modalities": ["text"]},
}


def _must_be(form: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"It must be {form}") from None

    return WrapValidator(validate)


Item = TypeVar("Item")
ListOf = Annotated[list[Item], Field(fail_fast=True)]
# A model reads only `str`s, which never name a file. Token ids would be another tokenizer's.
Row = Annotated[dict[str, str | int | float | bool], Field(min_length=1, max_length=_MAX_KEYS)]
Texts = Annotated[
    str | Row | Annotated[ListOf[str] | ListOf[Row], Field(min_length=1)],
    _must_be("a string, an object with the template's fields, or a list of either. Token ids aren't taken"),
]
# Each further field would be another copy of the text.
TemplateText = Annotated[
    Annotated[str, Field(max_length=1000, pattern=r"^[^{]*(\{[^{]*){0,8}$")],
    _must_be("a template of up to 1,000 characters and 8 fields"),
]
StopSequence = Annotated[str, Field(min_length=1, max_length=256)]


class Strict(BaseModel):
    """A JSON object whose values aren't converted, and whose unknown keys are refused. A null counts as left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MAX_KEYS:
            raise ValueError(f"It has over {_MAX_KEYS} keys. Leave out those that aren't parameters")
        return {key: x for key, x in given.items() if x is not None and not _is_neutral(key, x)}


def _is_neutral(key: str, value: object) -> bool:
    # A `logprobs` of 0 asks for those of the chosen tokens, and Python takes 0 for False.
    return key in _NEUTRAL and value == _NEUTRAL[key] and isinstance(value, bool) == isinstance(_NEUTRAL[key], bool)


class Body(Strict):
    model: str | None = Field(None, description="Any name gets the one model.")
    user: str | None = Field(None, description="It has no effect on an answer.")

    @model_validator(mode="before")
    @classmethod
    def _check_encodable(cls, given: Any) -> Any:
        try:
            json.dumps(given, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("A string has half of a surrogate pair, which is no character. Remove it") from None
        except RecursionError:
            raise ValueError("It is nested too deeply. Flatten it") from None
        return given


class TemplatedBody(Body):
    inputs: TemplateText | None = Field(None, description="A template in place of the model's. '{0}' means none.")


class JsonSchema(Strict):
    value: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = Field(None, description="The model sees neither this nor the schema.")
    strict: bool | None = Field(None, description="A schema is always enforced.")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema_if_needed(self) -> ResponseFormat:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("Give the type 'json_schema' and a json_schema together")
        return self

    def options(self) -> dict[str, Any]:
        if self.json_schema:
            return {"json_schema": self.json_schema.value}
        return {"json_schema": {"type": "object"}} if self.type == "json_object" else {}


class StreamOptions(Strict):
    include_usage: bool = False


class GenerationBody(TemplatedBody):
    """What completions and chat share."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    n: int = Field(1, ge=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        StopSequence | Annotated[ListOf[StopSequence], Field(max_length=16)],
        _must_be("a string of 1 to 256 characters, or a list of up to 16 such"),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    attribute: Annotated[str | int | None, _must_be("an attribute's name")] = None
    strength: float | None = None
    # These are `Decoding`'s, which checks them.
    beam_size: int | None = Field(None, le=_MAX_BEAMS)
    alpha: float | None = None
    keep_top_k: int | None = Field(None, lt=2**31)
    min_length: int | None = None
    no_repeat_ngram_size: int | None = None
    repetition_penalty: float | None = None
    choices: ListOf[str] | None = None
    regex: str | None = None
    extractive: bool | None = None

    def completion(self, limits: Limits) -> Completion:
        given = {name: getattr(self, name) for name in self.model_fields_set if name in DEFAULT_OPTIONS}
        options = {**given, **self.response_format.options()}
        if max_length := self._max_length():
            limits.check_max_length(max_length)
            options["max_length"] = max_length
        for name in options.keys() & set(CONSTRAINTS):
            limits.check_constraint(name, options[name])
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Completion(options, self.n, self.seed, stop, self.stream, self.attribute, self.strength)

    def _max_length(self) -> int | None:
        return self.max_tokens


class CompletionBody(GenerationBody):
    prompt: Texts


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Annotated[
        Literal["system", "developer", "user"],
        _must_be("'user', 'system' or 'developer'. T5 has no form for a conversation, so send no earlier answers"),
    ]
    content: Annotated[
        str | Annotated[ListOf[TextPart], Field(max_length=_MAX_MESSAGES)],
        _must_be(f"a string, or a list of up to {_MAX_MESSAGES} text parts"),
    ]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class ChatBody(GenerationBody):
    messages: ListOf[Message] = Field(min_length=1, max_length=_MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)

    def prompt(self, takes_instructions: bool) -> str:
        """The one text that T5 is given. Only a model that `takes_instructions` gets several messages, joined."""
        if not takes_instructions and [message.role for message in self.messages] != ["user"]:
            raise UserError(
                "This model was trained on inputs of one form, and an instruction would become part of that input. "
                "Send one message, with the role 'user'."
            )
        return "\n\n".join(message.text for message in self.messages)

    def _max_length(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


class EmbeddingBody(TemplatedBody):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the model's own number.")


class ClassifyBody(TemplatedBody):
    input: Texts
    labels: ListOf[str] | None = Field(None, description="By default, those that the model was trained on.")


class Document(Strict):
    text: str


class RerankBody(Body):
    query: str = Field(max_length=10_000)  # Each document gets a copy.
    documents: ListOf[Annotated[str | Document, _must_be("a string, or an object with only a text")]]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True
    prompt: TemplateText | None = None
    words: ListOf[Annotated[str, Field(max_length=256)]] | None = None
