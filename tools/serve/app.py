"""The server's routes, and who may use them."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from npuc.ir.diagnostics import InputError
from npuc.tools.running.model import Model
from npuc.tools.running.settings import Settings
from npuc.tools.serve.answers import ChatAnswer, CompletionAnswer, Document
from npuc.tools.serve.errors import ApiError
from npuc.tools.serve.queue import Call, Job, Queue
from npuc.tools.serve.requests import Body, Chat, Completion
from npuc.tools.serve.retrieval import Embeddings, Rerank, Retrieval
from npuc.tools.serve.transcriptions import LARGEST_UPLOAD, Transcription

LOCAL_NAMES = ("127.0.0.1", "localhost", "::1")
_BODY_BYTES, _BODY_BYTES_A_TOKEN = 1 << 20, 64
_BYTES_OF_TEXTS = 16 << 20


class Server:
    """`defaults` are settings for every reply, and `reading` those for embedding and reranking.
    A request's own replace them."""

    def __init__(
        self,
        model: Model,
        *,
        name: str,
        most_waiting: int,
        api_key: str | None = None,
        is_local: bool = True,
        defaults: Mapping[str, Any] = {},
        reading: Mapping[str, Any] = {},
    ) -> None:
        self._name, self._context, self._defaults = name, model.context, dict(defaults)
        self._api_key, self._is_local, self._reading = api_key, is_local, dict(reading)
        self._queue, self._started = Queue(model, most_waiting), int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()
        self.app = Starlette(
            routes=[
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/v1/completions", self._completion, methods=["POST"]),
                Route("/v1/embeddings", self._embeddings, methods=["POST"]),
                Route("/v1/rerank", self._rerank, methods=["POST"]),
                Route("/v1/audio/transcriptions", self._transcription, methods=["POST"]),
                Route("/v1/audio/translations", self._transcription, methods=["POST"]),
            ],
            exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _failure),
            lifespan=self._lifespan,
        )

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self._queue.close()

    def _admit(self, request: Request) -> None:
        if self._api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        elif self._is_local:
            # Any web page can have a browser send requests to this machine.
            host = f"//{request.headers.get('host', 'localhost')}"
            if not all(map(_is_local, (host, request.headers.get("origin", host)))):
                raise ApiError(
                    403, "a request from another site or by another name needs --api-key"
                )

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        entry = {"id": self._name, "object": "model", "created": self._started, "owned_by": "npuc"}
        entry["max_model_len"] = self._context
        if (name := request.path_params.get("name")) not in (None, self._name):
            raise ApiError(404, f"the only model is '{self._name}'", "model", "model_not_found")
        return JSONResponse(entry if name else {"object": "list", "data": [entry]})

    async def _chat(self, request: Request) -> Response:
        body = Chat.read(await self._read(request))
        return await self._answer(request, body, ChatAnswer(self._name))

    async def _completion(self, request: Request) -> Response:
        body = Completion.read(await self._read(request))
        return await self._answer(request, body, CompletionAnswer(self._name))

    async def _embeddings(self, request: Request) -> Response:
        return await self._retrieve(request, Embeddings)

    async def _rerank(self, request: Request) -> Response:
        return await self._retrieve(request, Rerank)

    async def _retrieve(self, request: Request, kind: type[Retrieval]) -> Response:
        body = kind.read(await self._read(request, _BYTES_OF_TEXTS))

        def work(model: Model) -> Response:
            document = body.answer(model.reader, body.reading(self._reading))
            return JSONResponse(document | {"model": self._name})

        self._watch(request, call := self._queue.call(work))
        response: Response = await call.result()
        return response

    async def _transcription(self, request: Request) -> Response:
        body, translates = (
            await self._read(request, LARGEST_UPLOAD),
            "translations" in request.url.path,
        )
        asked = await Transcription.read(request.headers, body, translates)
        self._watch(request, call := self._queue.call(asked.answer))
        response: Response = await call.result()
        return response

    def _watch(self, request: Request, job: Job | Call) -> None:
        watcher = asyncio.create_task(_cancel_on_leaving(request, job))
        self._watchers.add(watcher)  # the loop holds a task only weakly
        watcher.add_done_callback(self._watchers.discard)

    async def _read(self, request: Request, most: int | None = None) -> bytes:
        self._admit(request)
        most, body = most or _BODY_BYTES + _BODY_BYTES_A_TOKEN * self._context, bytearray()
        try:
            async for part in request.stream():
                body += part
                if len(body) > most:
                    message = f"the request is larger than the limit of {most:,} bytes"
                    raise ApiError(413, message, code="request_too_large")
        except ClientDisconnect:
            raise ApiError(400, "the request was cut short") from None
        return bytes(body)

    async def _answer(self, request: Request, body: Body, answer: CompletionAnswer) -> Response:
        settings = body.settings(self._context, self._defaults)
        try:
            Settings.of(settings)  # so that a bad request does not wait for its turn
        except InputError as error:
            raise ApiError.of(error, is_clients=True) from None
        self._watch(request, job := self._queue.submit(body.given_prompt(), settings))
        event = await job.next()
        if body.stream:
            events = _events(job, answer, body.wants_usage)
            return StreamingResponse(
                events, 200, {"cache-control": "no-cache"}, "text/event-stream"
            )
        while isinstance(event, str):
            event = await job.next()
        return JSONResponse(answer.whole(event))


def _is_local(address: str) -> bool:
    try:
        return urlsplit(address).hostname in LOCAL_NAMES
    except ValueError:
        return False


async def _cancel_on_leaving(request: Request, job: Job | Call) -> None:
    """ASGI also says that the client has left once it has had its whole response."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancel()


async def _events(job: Job, answer: CompletionAnswer, with_usage: bool) -> AsyncIterator[str]:
    try:
        for document in answer.opening():
            yield _event(document)
        while isinstance(event := await job.next(), str):
            yield _event(answer.piece(event))
        for document in answer.closing(event, with_usage):
            yield _event(document)
    except ApiError as error:
        yield _event(error.document())
    yield "data: [DONE]\n\n"


def _event(document: Document) -> str:
    return f"data: {json.dumps(document)}\n\n"


async def _failure(_: Request, error: Exception) -> Response:
    failure = ApiError.of(error)
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(failure.status)
    return JSONResponse(failure.document(), failure.status, headers)
