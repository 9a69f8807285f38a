"""Which function answers which request."""

import re
from collections.abc import Awaitable, Callable

from infermeter._server import audio, kserve, openai, pooling, typed_events
from infermeter._server.engine import Engine
from infermeter._server.http import HttpError, HttpRequest, Response

Route = Callable[[HttpRequest, Engine], Awaitable[Response]]


async def _health(request: HttpRequest, engine: Engine) -> Response:
    return Response(b"", "text/plain")


async def _metrics(request: HttpRequest, engine: Engine) -> Response:
    return Response(engine.metrics.page(), "text/plain; version=0.0.4; charset=utf-8")


ROUTES: dict[tuple[str, str], Route] = {  # by method and a pattern of the path
    ("POST", "/v1/chat/completions"): openai.chat,
    ("POST", "/v1/completions"): openai.completions,
    ("POST", "/v1/responses"): typed_events.responses,
    ("POST", "/v1/messages"): typed_events.messages,
    ("POST", "/v1/audio/speech"): audio.speech,
    ("POST", "/v1/audio/transcriptions"): audio.transcription,
    ("POST", "/v1/embeddings"): pooling.embeddings,
    ("POST", "/v1/rerank"): pooling.rerank,
    ("GET", "/v1/models"): openai.models,
    ("GET", "/health"): _health,
    ("GET", "/metrics"): _metrics,
    **kserve.ROUTES,
}


async def answer(request: HttpRequest, engine: Engine) -> Response:
    refusal = HttpError(404, f"There is no route {request.path}.")
    for (method, pattern), route in ROUTES.items():
        if match := re.fullmatch(pattern, request.path):
            if method == ("GET" if request.method == "HEAD" else request.method):
                request.params = match.groupdict("")
                return await route(request, engine)
            refusal = HttpError(405, f"{request.path} takes {method}, not {request.method}.")
    raise refusal
