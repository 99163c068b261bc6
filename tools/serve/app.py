"""The server's routes, and who may use them."""

from __future__ import annotations

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from npuc.importers.tokenizers.tokenizer import Tokenizer
from npuc.ir.diagnostics import InputError
from npuc.tools.running.model import Model
from npuc.tools.running.settings import Settings
from npuc.tools.serve.answers import Answer, ChatAnswer, CompletionAnswer
from npuc.tools.serve.errors import ApiError
from npuc.tools.serve.queue import Job, Queue
from npuc.tools.serve.requests import Chat, Completion
from npuc.tools.serve.responses import Asking, ResponseAnswer, Store
from npuc.tools.serve.retrieval import Embeddings, Rerank, Retrieval
from npuc.tools.serve.transcriptions import LARGEST_UPLOAD, Transcription

LOCAL_NAMES = ("127.0.0.1", "localhost", "::1")
_BODY_BYTES, _BODY_BYTES_A_TOKEN = 1 << 20, 64
_BYTES_OF_TEXTS, _BYTES_OF_IMAGES = 16 << 20, 48 << 20


class Server:
    """`defaults` are settings for every reply, and `reading` those for embedding and reranking.
    A request's own replace them. Each of the `adapters` is one of the models under that file."""

    def __init__(
        self,
        models: Mapping[str, Model],
        *,
        most_waiting: int,
        adapters: Mapping[str, tuple[Model, Path]] = {},
        api_key: str | None = None,
        is_local: bool = True,
        defaults: Mapping[str, Any] = {},
        reading: Mapping[str, Any] = {},
    ) -> None:
        self._served, self._defaults, self._reading = dict(models), dict(defaults), dict(reading)
        self._served |= {name: model for name, (model, _) in adapters.items()}
        self._adapters = {name: {"adapter": file} for name, (_, file) in adapters.items()}
        self._api_key, self._is_local = api_key, is_local
        context = max(model.context for model in models.values())
        self._most_text = _BODY_BYTES + _BODY_BYTES_A_TOKEN * context
        sees = any(model.takes_images for model in models.values())
        self._most_chat = self._most_text + _BYTES_OF_IMAGES * sees
        self._queue, self._store, self._started = Queue(most_waiting), Store(), int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()
        self.app = Starlette(
            routes=[
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/v1/completions", self._completion, methods=["POST"]),
                Route("/v1/responses", self._response, methods=["POST"]),
                Route("/v1/responses/{id}", self._stored_response, methods=["GET", "DELETE"]),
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

    def _chosen(self, name: str | None) -> str:
        """The model for a request. If there is only one, any name will do."""
        if len(self._served) == 1:
            return next(iter(self._served))
        if name not in self._served:
            raise self._unknown(name)
        return name

    def _unknown(self, name: str | None) -> ApiError:
        message = f"model must be one of {', '.join(self._served)}, not {name!r:.200}"
        return ApiError(404, message, "model", "model_not_found")

    def _speaker(self, asked: str | None) -> tuple[str, Tokenizer]:
        tokenizer = self._served[name := self._chosen(asked)].tokenizer
        assert tokenizer
        return name, tokenizer

    async def _models(self, request: Request) -> Response:
        self._admit(request)
        usual = {"object": "model", "created": self._started, "owned_by": "npuc"}
        entries = {
            name: {"id": name, **usual, "max_model_len": model.context}
            for name, model in self._served.items()
        }
        if not (name := request.path_params.get("name")):
            return JSONResponse({"object": "list", "data": [*entries.values()]})
        if name not in entries:
            raise self._unknown(name)
        return JSONResponse(entries[name])

    async def _chat(self, request: Request) -> Response:
        body = Chat.read(sent := await self._read(request, self._most_chat))
        self._check_text(sent, body)
        return await self._answer(request, ChatAnswer(*self._speaker(body.model), body))

    async def _completion(self, request: Request) -> Response:
        body = Completion.read(await self._read(request))
        return await self._answer(request, CompletionAnswer(*self._speaker(body.model), body))

    async def _response(self, request: Request) -> Response:
        body = Asking.read(sent := await self._read(request, self._most_chat))
        answer = ResponseAnswer(*self._speaker(body.model), body, self._store)
        assert isinstance(answer.body, Chat)
        self._check_text(sent, answer.body)
        return await self._answer(request, answer)

    def _check_text(self, sent: bytes, chat: Chat) -> None:
        """The room for images is for them alone."""
        if len(sent) - sum(len(image["url"]) for image in chat.images()) > self._most_text:
            message = f"the request's text is larger than the limit of {self._most_text:,} bytes"
            raise ApiError(413, message, code="request_too_large")

    async def _stored_response(self, request: Request) -> Response:
        self._admit(request)
        id_, deletes = request.path_params["id"], request.method == "DELETE"
        found = self._store.find(id_, forget=deletes)["response"]
        return JSONResponse(
            {"id": id_, "object": "response", "deleted": True} if deletes else found
        )

    async def _embeddings(self, request: Request) -> Response:
        return await self._retrieve(request, Embeddings)

    async def _rerank(self, request: Request) -> Response:
        return await self._retrieve(request, Rerank)

    async def _retrieve(self, request: Request, kind: type[Retrieval]) -> Response:
        body = kind.read(await self._read(request, _BYTES_OF_TEXTS))
        name = self._chosen(body.model)

        def work(_: Job) -> Iterator[Response]:
            document = body.answer(self._served[name].reader, body.reading(self._reading))
            yield JSONResponse(document | {"model": name})

        return await self._result(request, work)

    async def _transcription(self, request: Request) -> Response:
        body = await self._read(request, LARGEST_UPLOAD)
        asked = await Transcription.read(request.headers, body, "translations" in request.url.path)
        model = self._served[self._chosen(asked.model)]
        return await self._result(request, lambda _: [asked.answer(model)])

    async def _result(self, request: Request, work: Callable[[Job], Iterable[Any]]) -> Response:
        """The work's first result. It is cancelled if the client leaves."""
        job = self._queue.submit(work)
        watcher = asyncio.create_task(_cancel_on_leaving(request, job))
        self._watchers.add(watcher)  # the loop holds a task only weakly
        watcher.add_done_callback(self._watchers.discard)
        response: Response = await job.next()
        return response

    async def _read(self, request: Request, most: int | None = None) -> bytes:
        self._admit(request)
        most, body = most or self._most_text, bytearray()
        try:
            async for part in request.stream():
                body += part
                if len(body) > most:
                    message = f"the request is larger than the limit of {most:,} bytes"
                    raise ApiError(413, message, code="request_too_large")
        except ClientDisconnect:
            raise ApiError(400, "the request was cut short") from None
        return bytes(body)

    async def _answer(self, request: Request, answer: Answer) -> Response:
        model, body = self._served[answer.model], answer.body
        try:  # now, so that a bad request does not wait for its turn
            defaults = self._defaults | self._adapters.get(answer.model, {})
            chosen = Settings.of(settings := body.settings(model.context, defaults))
        except InputError as error:
            raise ApiError.of(error, is_clients=True) from None
        if (highest := max(chosen.logit_bias or [-1])) >= model.bundle.manifest.vocabulary:
            message = f"logit_bias names token {highest}, outside the model's vocabulary"
            raise ApiError(400, message, "logit_bias")
        first, *others = body.replies(settings)

        def work(job: Job) -> Iterator[Response | str]:
            # The first is started before any stream, so that a bad prompt gets a status of its own.
            later = (job.start(model, *each) for each in others)
            replies = itertools.chain([job.start(model, *first)], later)
            if not body.stream:
                yield JSONResponse(answer.whole(replies))
                return
            headers = {"cache-control": "no-cache"}
            yield StreamingResponse(_events(job, answer), 200, headers, "text/event-stream")
            yield from answer.events(replies)

        return await self._result(request, work)


def _is_local(address: str) -> bool:
    try:
        return urlsplit(address).hostname in LOCAL_NAMES
    except ValueError:
        return False


async def _cancel_on_leaving(request: Request, job: Job) -> None:
    """ASGI also says that the client has left once it has had its whole response."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.cancel()


async def _events(job: Job, answer: Answer) -> AsyncIterator[str]:
    try:
        while event := await job.next():
            yield event
    except ApiError as error:
        yield answer.last_event(error)
    else:
        yield answer.last_event(None)


async def _failure(_: Request, error: Exception) -> Response:
    failure = ApiError.of(error)
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(failure.status)
    return JSONResponse(failure.document(), failure.status, headers)
