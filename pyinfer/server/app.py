"""The routes."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import Error, InputError
from ..generation.job import Job
from ..generation.options import INT32_MAX
from ..model import Model
from . import requests
from .refusals import check_caller, describe, read_json
from .requests import Body, field
from .responses import NOTHING, ChatCompletion, Completion, LlamaCompletion
from .worker import News, Worker

OPENAI_COMPLETION_TOKENS = 16


def _json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    return _json(body, status)


class _Generation(Response):
    """Runs its jobs while it is being sent, and drops them if the client goes away. Nothing is sent before the first
    news, so that an error up to then has its proper status."""

    def __init__(self, worker: Worker, jobs: Sequence[Job], form: Completion, body: Body) -> None:
        super().__init__()
        self._worker, self._jobs, self._form = worker, jobs, form
        self._streams = field(body, "stream", bool, False)
        self._adds_usage = field(field(body, "stream_options", dict, {}), "include_usage", bool, False)

    async def _news(self) -> AsyncGenerator[News]:
        ticket, left = self._worker.submit(self._jobs), len(self._jobs)
        try:
            while left:
                news = await ticket.news.get()
                if news.error:
                    raise news.error
                left -= bool(news.output.stop_reason)
                yield news
        finally:
            self._worker.close(ticket)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        outputs, started = [NOTHING] * len(self._jobs), False

        async def event(data: str) -> None:
            nonlocal started
            if not started:
                started, headers = True, [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})

        try:
            async with aclosing(self._news()) as stream:
                async for news in stream:
                    if self._streams:
                        await event(json.dumps(self._form.chunk(news.choice, news.output, outputs[news.choice])))
                    outputs[news.choice] = news.output
            if not self._streams:
                return await _json(self._form.whole(outputs))(scope, receive, send)
            if self._adds_usage:
                await event(json.dumps(self._form.usage_chunk(outputs)))
            if self._form.ends_with_done:
                await event("[DONE]")
        except (Error, HTTPException) as error:
            status, body = describe(error)
            if not started:
                return await _json(body, status)(scope, receive, send)
            await event(json.dumps(body))
        await send({"type": "http.response.body"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(hang_up())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()


def create_app(
    model: Model, *, name: str | None = None, api_key: str | None = None, on_loopback: bool = True
) -> FastAPI:
    """An ASGI application. Anywhere but on loopback, it needs an API key."""
    if not (on_loopback or api_key):
        raise InputError("serving on an address other than loopback needs an API key")
    name, worker, tokenizer = name or model.path.stem, Worker(model), model.tokenizer
    tokenizer.encode("ready")  # these two now, rather than while requests wait
    model._runtime.compile_ahead()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        worker.stop()

    async def guard(request: Request) -> None:
        check_caller(request, api_key, on_loopback)

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(guard)], openapi_url=None)
    for kind in (Error, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)

    async def generate(
        request: Request, make_jobs: Callable[..., list[Job]], form: type[Completion], *more: int
    ) -> Response:
        body = await read_json(request)
        try:
            jobs = await run_in_threadpool(make_jobs, model, body, *more)
        except RecursionError:
            raise InputError("the request is nested too deeply") from None
        return _Generation(worker, jobs, form(tokenizer, name, jobs), body)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, requests.chat_jobs, ChatCompletion)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(request, requests.completion_jobs, Completion, OPENAI_COMPLETION_TOKENS)

    @app.post("/completion")
    async def complete_as_llama_server(request: Request) -> Response:
        return await generate(request, requests.completion_jobs, LlamaCompletion, INT32_MAX)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_json(request)
        arguments = field(body, "content", str), None if field(body, "add_special", bool, False) else False
        ids = await run_in_threadpool(tokenizer.encode, *arguments, special=field(body, "parse_special", bool, True))
        if not field(body, "with_pieces", bool, False):
            return _json({"tokens": ids.tolist()})
        pieces = (tokenizer.to_bytes(token, special=True).decode(errors="replace") for token in ids.tolist())
        return _json(
            {"tokens": [{"id": token, "piece": piece} for token, piece in zip(ids.tolist(), pieces, strict=True)]}
        )

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "pyinfer"}]})

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics), media_type=CONTENT_TYPE_LATEST)

    return app
