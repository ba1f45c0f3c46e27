"""The server's routes. Each translates a request into a call of a `TextModel`, which runs in the request's thread."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import math
import re
import secrets
import time
from pathlib import Path
from typing import Any, AsyncIterator, Callable, Iterator, Sequence

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, StreamingResponse
from starlette.exceptions import HTTPException

from ipu_t5.core import __version__
from ipu_t5.core.errors import UserError
from ipu_t5.inference.ranking import ranking_inputs, relevance_scores
from ipu_t5.serving import bodies
from ipu_t5.serving.completions import Piece
from ipu_t5.serving.middleware import STREAM_STATUS, Access, Guard, Recorder
from ipu_t5.serving.replies import CompletionReply, error_content, error_reply, event, json_reply
from ipu_t5.serving.service import ModelRequest, Service, api_names

_STARTED = int(time.time())
_router = APIRouter()


def create_app(service: Service, access: Access) -> FastAPI:
    # FastAPI's own pages load scripts from elsewhere, and a redirect would quote the Host header.
    app = FastAPI(title="ipu_t5", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_router)
    for kind in (RequestValidationError, HTTPException):  # `Guard` answers any other.
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, access=access, max_body_bytes=service.limits.max_body_bytes)
    routes = {getattr(route, "path", "") for route in _router.routes}
    app.add_middleware(Recorder, metrics=service.metrics, routes=routes)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return error_reply(error)


@_router.get("/", include_in_schema=False)
async def page() -> Response:
    html = Path(__file__).with_name("page.html").read_text("utf-8")
    hashes = {
        kind: base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        for kind, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL)
    }
    inline = "".join(f"{kind}-src 'sha256-{digest}'; " for kind, digest in hashes.items())
    policy = f"default-src 'none'; {inline}connect-src 'self'; img-src data:; frame-ancestors 'none'"
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


@_router.get("/health")
@_router.head("/health", include_in_schema=False)
async def health() -> Response:
    return json_reply({"status": "ok"})


@_router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(_service(request).metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@_router.get("/v1/models")
async def models(request: Request) -> Response:
    return json_reply({"object": "list", "data": [_description(_service(request))]})


@_router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    return json_reply(_description(_service(request)))


@_router.post("/v1/completions")
async def completions(request: Request, body: bodies.CompletionBody) -> Response:
    return await _complete(request, body, _as_list(body.prompt))


@_router.post("/v1/chat/completions")
async def chat_completions(request: Request, body: bodies.ChatBody) -> Response:
    return await _complete(request, body, [body.prompt(_service(request).takes_instructions or bool(body.inputs))])


@_router.post("/v1/embeddings")
async def embeddings(request: Request, body: bodies.EmbeddingBody) -> Response:
    texts, size = _as_list(body.input), _service(request).batchers.predictor.architecture.d_model
    if body.dimensions not in (None, size):
        raise UserError(f"This model's embeddings have {size} dimensions. Leave out dimensions.")

    def embed(use: ModelRequest) -> dict[str, Any]:
        vectors = use.model.runner.embed(use.read_inputs(texts, body.inputs)).astype("<f4")
        is_base64 = body.encoding_format == "base64"
        encoded = [base64.b64encode(vector.tobytes()).decode() for vector in vectors] if is_base64 else vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        return {"object": "list", "data": data}

    return await _answer(request, len(texts), embed)


@_router.post("/classify")
async def classify(request: Request, body: bodies.ClassifyBody) -> Response:
    texts, limits = _as_list(body.input), _service(request).limits
    limits.check_inputs(len(body.labels or ()), "labels")

    def probabilities(use: ModelRequest) -> dict[str, Any]:
        limits.check_label_tokens(sum(use.model.runner.vocabulary.lengths(body.labels or ())))
        found = use.model.classify(use.read_inputs(texts, body.inputs), body.labels, inputs=None)
        data = [{"index": index, "label": next(iter(each)), "probabilities": each} for index, each in enumerate(found)]
        return {"object": "list", "data": data}

    return await _answer(request, len(texts), probabilities)


@_router.post("/rerank")
@_router.post("/v1/rerank", include_in_schema=False)  # Where Jina's and Cohere's clients send it.
@_router.post("/v2/rerank", include_in_schema=False)
async def rerank(request: Request, body: bodies.RerankBody) -> Response:
    documents = [each if isinstance(each, str) else each.text for each in body.documents]

    def ranking(use: ModelRequest) -> dict[str, Any]:
        texts, answers = ranking_inputs(use.model.runner, body.query, documents, body.prompt, body.words)
        use.count_inputs(texts)
        scores = relevance_scores(use.model.runner, texts, answers)
        results = [
            {"index": index, "relevance_score": math.exp(scores[index])}
            | ({"document": {"text": documents[index]}} if body.return_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
        ]
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results}

    return await _answer(request, len(documents), ranking)


def _service(request: Request) -> Service:
    return request.app.state.service


def _as_list(texts: Any) -> list[Any]:
    return texts if isinstance(texts, list) else [texts]


def _description(service: Service) -> dict[str, Any]:
    """OpenAI's model object, and what a client such as the page needs to know besides."""
    model = service.model
    return {
        **{"id": service.name, "object": "model", "created": _STARTED, "owned_by": "ipu_t5"},
        "templates": [{"fields": list(map(str, each.fields)), "literals": each.literals} for each in service.templates],
        "labels": list(model.runner.config.labels),
        "attributes": list(model.rewriter.attributes) if model.rewriter else [],
        "limits": dataclasses.asdict(service.limits),
    }


async def _answer(request: Request, inputs: int, content: Callable[[ModelRequest], dict[str, Any]]) -> Response:
    """The reply with this `content`, which is made in the request's thread."""
    service = _service(request)

    def reply(use: ModelRequest) -> list[Response]:
        found = content(use)
        return [json_reply({"model": service.name, "usage": use.usage(), **found})]

    (response,) = [each async for each in service.start(inputs, reply)]
    return response


async def _complete(request: Request, body: bodies.GenerationBody, texts: Sequence[Any]) -> Response:
    service, inputs = _service(request), len(texts) * body.n
    with api_names():
        completion = body.completion(service.limits)
    reply = CompletionReply(service.name, is_chat=isinstance(body, bodies.ChatBody))

    def pieces(use: ModelRequest) -> Iterator[Piece]:
        for piece in completion.pieces(use.model, use.predictor, use.read_inputs(texts, body.inputs)):
            service.metrics.output_tokens.inc(piece.tokens)
            yield piece

    if not body.stream:
        return await _answer(request, inputs, lambda use: reply.whole(pieces(use), use))
    events = service.start(inputs, lambda use: reply.events(pieces(use), use, body.stream_options.include_usage))
    first = await events.__anext__()  # Until then, an error can have its own status.

    async def stream() -> AsyncIterator[bytes]:
        yield first
        try:
            async for each in events:
                yield each
        except Exception as error:
            request.scope[STREAM_STATUS], content = error_content(error)
            yield event(content)

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # nginx would hold the events back.
    return StreamingResponse(stream(), media_type="text/event-stream", headers=headers)
