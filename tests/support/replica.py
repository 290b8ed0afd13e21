"""A stand-in for a vLLM server that can be made to fail in particular ways."""

import asyncio
import json
import threading

from aiohttp import web

from tests.support import models


class FakeReplica:
    """Generates `script`, going on from wherever the prompt has got to in it."""

    def __init__(self, family, script="Hello.", host="127.0.0.1", port=0, key=None):
        self.family, self.key = family, key
        self.script = [*models.encode(family, script), models.files(family).special_id("eos_token")]
        self.fault, self.fault_after, self.delay = None, 0, 0.0
        self.requests = []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.port = self._run(self._start(host, port))
        self.url = f"http://{host}:{self.port}"

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(10)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _start(self, host, port):
        @web.middleware
        async def check_key(request, handler):
            if request.headers.get("Authorization") != (self.key and f"Bearer {self.key}"):
                raise web.HTTPUnauthorized
            return await handler(request)

        app = web.Application(middlewares=[check_key])
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/inference/v1/generate", self._generate)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port).start()
        return self._runner.addresses[0][1]

    async def _models(self, request):
        return web.json_response({"data": [{"id": "theirs", "max_model_len": 2000}]})

    async def _tokenize(self, request):
        return web.json_response(
            {"tokens": models.encode(self.family, (await request.json())["prompt"])}
        )

    async def _generate(self, request):
        body = await request.json()
        if not body["request_id"].startswith("probe"):
            self.requests.append(body)
        if self.fault == "no route":
            raise web.HTTPNotFound
        if self.fault == "frozen":
            await asyncio.sleep(60)
        prompt = body["token_ids"]
        done = max(
            n for n in range(len(self.script)) if prompt[len(prompt) - n :] == self.script[:n]
        )
        ids = self.script[done:][: body["sampling_params"]["max_tokens"]]
        response = web.StreamResponse()
        await response.prepare(request)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        for place, id in enumerate(ids):
            await asyncio.sleep(self.delay)
            if self.fault and place >= self.fault_after:
                return await self._fail(request, response, send)
            finish = None if place < len(ids) - 1 else "stop" if id == self.script[-1] else "length"
            await send({"choices": [{"index": 0, "token_ids": [id], "finish_reason": finish}]})
        await send(
            {
                "choices": [],
                "usage": {
                    "prompt_tokens": len(prompt),
                    "prompt_tokens_details": {"cached_tokens": 2},
                },
            }
        )
        return response

    async def _fail(self, request, response, send):
        await asyncio.sleep(0.05)
        if self.fault == "reset":
            request.transport.abort()
        elif self.fault == "silence":
            self.fault_after = 0
            await asyncio.sleep(60)
        elif self.fault == "abort":
            await send({"choices": [{"index": 0, "token_ids": [], "finish_reason": "abort"}]})
        elif self.fault != "clean end":
            await send({"error": {"message": "Refused", "code": self.fault}})
        return response
