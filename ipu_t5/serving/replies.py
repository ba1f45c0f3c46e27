"""Replies in OpenAI's formats: completions, whole or as server-sent events, and errors."""

from __future__ import annotations

import json
import secrets
import time
import traceback
from typing import Any, Iterable, Iterator, Mapping, Sequence

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import our_settings
from ipu_t5.serving.bodies import GenerationBody
from ipu_t5.serving.completions import Piece
from ipu_t5.serving.service import ModelRequest, QueueFullError

DONE = b"data: [DONE]\n\n"
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ROUTING_MESSAGES = {
    404: "There is no such route. /openapi.json lists them, and OpenAI's client needs a base_url that ends in /v1.",
    405: "This route takes another method. /openapi.json lists them.",
}


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content, allow_nan=False), status, headers, "application/json")


def event(content: object) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


class CompletionReply:
    """The reply to one request for completions, or with `is_chat`, for chat completions."""

    def __init__(self, model: str, is_chat: bool):
        self._is_chat = is_chat
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, pieces: Iterable[Piece], request: ModelRequest) -> dict[str, Any]:
        """For choices that each come in one piece."""
        ordered = sorted(pieces)
        choices = [self._choice(piece, "message", is_first=True) for piece in ordered]
        kind = "chat.completion" if self._is_chat else "text_completion"
        usage = request.usage(sum(piece.tokens for piece in ordered))
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def events(self, pieces: Iterable[Piece], request: ModelRequest, with_usage: bool) -> Iterator[bytes]:
        head = {**self._head, "object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        begun: set[int] = set()
        tokens = 0
        for piece in pieces:
            yield event({**head, "choices": [self._choice(piece, "delta", is_first=piece.choice not in begun)]})
            begun.add(piece.choice)
            tokens += piece.tokens
        if with_usage:
            yield event({**head, "choices": [], "usage": request.usage(tokens)})
        yield DONE

    def _choice(self, piece: Piece, key: str, is_first: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": piece.text} if is_first else {"content": piece.text}
        text = {key: message} if self._is_chat else {"text": piece.text}
        return {"index": piece.choice, **text, "logprobs": None, "finish_reason": piece.finish_reason}


def error_reply(error: Exception) -> Response:
    status, content = error_content(error)
    headers = error.headers if isinstance(error, HTTPException) else {"Retry-After": "1"} if status == 429 else None
    return json_reply(content, status, headers)


def error_content(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body for any error. The server's own faults are logged, and their cause isn't sent."""
    parameter = None
    if isinstance(error, RequestValidationError):
        status, message, parameter = _invalid_body(error.errors()[0])
    elif isinstance(error, HTTPException):
        status, message = error.status_code, _ROUTING_MESSAGES.get(error.status_code, error.detail)
    elif isinstance(error, (UserError, QueueFullError)):
        status, message = 422 if isinstance(error, UserError) else 429, str(error)
    else:
        frames = "".join(traceback.format_tb(error.__traceback__))  # Its message may quote a user's text.
        log.error(f"A request failed with {type(error).__name__}:\n{frames}")
        status, message = 500, "The server failed on this request. Its log says where."
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": parameter, "code": None}}


def _invalid_body(problem: Mapping[str, Any]) -> tuple[int, str, str | None]:
    """The status, message and parameter for one of Pydantic's errors."""
    path: Sequence[Any] = problem["loc"][1:]
    if problem["type"] == "json_invalid":
        return 400, f"The body isn't valid JSON at character {path[0]}: {problem['ctx']['error']}.", None
    if not path and problem["type"] != "value_error":
        return 422, "The body must be a JSON object.", None
    name = f"{'.'.join(map(str, path)):.80}"
    if problem["type"] == "extra_forbidden":
        meant = [key.partition(".")[2] for key in our_settings(name) if key.startswith("Decoding.")]
        meant = ["max_tokens" if each == "max_length" else each for each in meant]
        hint = "".join(
            f" Did you mean {each}?" for each in meant if each in GenerationBody.model_fields.keys() - {name}
        )
        return 422, f"This route doesn't support the parameter {name}. Leave it out.{hint}", name
    if problem["type"] == "missing":
        return 422, f"The request lacks {name}. Give it.", name
    return 422, f"{name or 'The body'} isn't valid. {problem['msg'].replace('Value error, ', '')}.", name or None
