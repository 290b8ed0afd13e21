"""A stand-in for a vLLM server that can be made to fail in particular ways."""

import asyncio
import base64
import io
import json
import threading

import numpy as np
from aiohttp import web

from tests.support import models

POISON = 666
"""A seed on which a replica dies, after `dies_after` tokens."""
# In vLLM's own words.
FULL = "The engine is currently busy and cannot accept new requests. Please try again later."
PAUSED = "Generation is paused. Please retry after it resumes."
TOP_TWO = {
    "raw_logprobs": (-0.1, -3.0),
    "processed_logprobs": (0.0, -9999.0),
    "processed_logits": (17.5, -9999.0),
}


def experts_for(ids):
    """As the scripted vLLM has them. The last token has no row."""
    return np.array([[(place % 256, id % 256)] for place, id in enumerate(ids[:-1])], np.uint8)


def packed(rows):
    np.save(file := io.BytesIO(), rows)
    return base64.b64encode(file.getvalue()).decode()


def unpacked(text):
    return np.load(io.BytesIO(base64.b64decode(text)))


class FakeReplica:
    """Generates `script`, going on from wherever the prompt has got to in it."""

    def __init__(self, family, script="Hello.", host="127.0.0.1", port=0, key=None, root=None):
        self.family, self.key, self.root = family, key, root
        self.dies_after, self.is_dead, self.fails_on = 0, False, None
        self.context = 2000
        self.adapters = []
        self.is_matryoshka = False
        self.pause = None
        """As vLLM's modes, "keep" and "abort"; or "loading", when the engine answers nothing."""
        self._open = set()
        self.drops_reused, self.dropped = False, 0
        """As if each connection's time for idling ended just as its second request came."""
        self.script = self._ids(script)
        self.next_scripts = []
        """Each request takes one of these texts for the script, while there are any."""
        self.fault, self.fault_after, self.delay = None, 0, 0.0
        self.requests = []
        self.owned_by, self.logprobs_mode, self.returns_masks = "vllm", "raw_logprobs", False
        self.ranks, self.asked_ranks = 1, []
        """How many data-parallel ranks it has, and which each of `requests` asked for."""
        self.has_stuck_rank = False
        self.weight_version = None
        self.commands, self.failing_routes, self.unreadable = [], set(), set()
        """With a `weight_version`, it has the routes for training. It cannot read those paths."""
        self.workers, self.weights_path = 1, None
        self.tells_experts = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.port = self._run(self._start(host, port))
        self.url = f"http://{host}:{self.port}"

    def _ids(self, text):
        return [
            *models.encode(self.family, text),
            models.files(self.family).special_id("eos_token"),
        ]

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
            is_dropped = self.drops_reused and request.transport in self._open
            self.dropped += is_dropped
            if self.is_dead or is_dropped:
                request.transport.abort()
                raise web.HTTPServiceUnavailable
            self._open.add(request.transport)
            return await handler(request)

        app = web.Application(middlewares=[check_key], client_max_size=1 << 30)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health_generate", self._health)
        app.router.add_post("/v1/embeddings", self._embed)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/inference/v1/generate", self._generate)
        app.router.add_route("*", "/{route:.*}", self._command)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port).start()
        return self._runner.addresses[0][1]

    async def _models(self, request):
        card = {"id": "theirs", "root": self.root, "max_model_len": self.context}
        card["owned_by"] = self.owned_by
        adapters = [{"id": name, "root": f"/{name}", "parent": "theirs"} for name in self.adapters]
        return web.json_response({"data": [card, *adapters]})

    async def _embed(self, request):
        """An input's embedding is its length and a 1."""
        body = await request.json()
        inputs, size = body["input"], body.get("dimensions")
        if size and not self.is_matryoshka:
            message = "Model 'theirs' does not support Matryoshka embeddings."
            return web.json_response({"error": {"message": message}}, status=400)
        if inputs == [[POISON]]:
            return await self._die(web.Response())
        if self.fault == "reset" and len(inputs) > 1:
            request.transport.abort()
        self.requests += [inputs] * (len(inputs) > 1)
        items = [{"index": i, "embedding": [len(ids), 1][:size]} for i, ids in enumerate(inputs)]
        return web.json_response({"data": items[::-1]})

    async def _command(self, request):
        if self.weight_version is None:
            raise web.HTTPNotFound
        route, body = request.path, await request.json() if request.method == "POST" else None
        if request.method == "POST":
            self.commands.append((request.path_qs, body))
        path = body["kwargs"]["weights_path"] if route == "/collective_rpc" else None
        if route in self.failing_routes or path in self.unreadable:
            return web.json_response({"error": {"message": "No luck"}}, status=500)
        match route:
            case "/pause" | "/resume":
                self.pause = request.query.get("mode", "abort") if route == "/pause" else None
            case "/collective_rpc":
                self.weights_path = path
            case "/update_weight_version" | "/finish_weight_update":
                self.weight_version = body.get("new_version") or body["weight_version"]
            case "/v1/load_lora_adapter":
                self.adapters.append(body["lora_name"])
                return web.Response(text="Success")
            case "/abort_requests":
                raise web.HTTPNotFound
        replies = {
            "/is_paused": {"is_paused": bool(self.pause)},
            "/weight_info": {"weight_version": self.weight_version},
            "/get_world_size": {"world_size": self.workers},
        }
        return web.json_response(replies.get(route, {"success": True}))

    async def _health(self, request):
        if self.has_stuck_rank:
            return web.json_response({"reason": "probe_timeout"}, status=503)
        if self.fault in ("frozen", "silence") or self.pause == "loading":
            await asyncio.sleep(float(request.query["timeout_s"]))
            return web.json_response({"reason": "probe_timeout"}, status=503)
        if self.pause:
            return web.json_response({"reason": "sleeping"}, status=503)
        return web.Response()

    async def _tokenize(self, request):
        return web.json_response(
            {"tokens": models.encode(self.family, (await request.json())["prompt"])}
        )

    async def _generate(self, request):
        body, rank = await request.json(), request.headers.get("X-data-parallel-rank")
        params, is_probe = body["sampling_params"], body["request_id"].startswith("probe")
        if rank and int(rank) >= self.ranks:
            message = f"data_parallel_rank {rank} is out of range [0, {self.ranks})."
            return web.json_response({"error": {"message": message}}, status=400)
        if self.returns_masks and min(params["top_k"], params["temperature"]) <= 0:
            return web.json_response({"error": {"message": ""}}, status=500)
        if is_probe and not body.get("stream"):
            return self._one_token()
        if not is_probe:
            self.requests.append(body)
            self.asked_ranks.append(rank and int(rank))
            if self.next_scripts:
                self.script = self._ids(self.next_scripts.pop(0))
        if self.fault == "no route" or body.get("model", "theirs") not in (
            "theirs",
            *self.adapters,
        ):
            raise web.HTTPNotFound
        if self.fault == "frozen":
            await asyncio.sleep(60)
        if self.fault == "full":
            return web.json_response({"error": {"message": FULL, "code": 503}}, status=503)
        while self.fault == "prefill":
            await asyncio.sleep(0.02)
        prompt, seed = body["token_ids"], body["sampling_params"].get("seed", -1)
        done = max(
            n for n in range(len(self.script)) if prompt[len(prompt) - n :] == self.script[:n]
        )
        ids = self.script[done:][: body["sampling_params"]["max_tokens"]]
        response = web.StreamResponse()
        await response.prepare(request)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        def versions(count):
            span = {"version": version, "start": 0, "end": count}
            return {"weight_versions": [span] if version and count else None}

        version = self.weight_version
        if self.pause == "abort" or seed == self.fails_on:
            message, code = (PAUSED, 503) if self.pause else ("Internal server error", 500)
            await send({"error": {"message": message, "code": code}})
            return response
        for place, id in enumerate(ids):
            await asyncio.sleep(self.delay)
            while self.pause in ("keep", "loading"):
                await asyncio.sleep(0.02)
            if self.pause == "abort":
                choice = {"index": 0, "token_ids": [], "finish_reason": "abort"}
                await send({"choices": [choice | versions(place)]})
                return response
            if POISON <= seed < POISON + 200 and place >= self.dies_after:
                return await self._die(response)
            if self.fault and place >= self.fault_after:
                return await self._fail(request, response, send)
            finish = None if place < len(ids) - 1 else "stop" if id == self.script[-1] else "length"
            choice = {"index": 0, "token_ids": [id], "finish_reason": finish}
            if body["sampling_params"].get("logprobs") is not None:
                entry = {"token_id": id, "logprob": -id / 1000, "top_logprobs": []}
                choice["logprobs"] = {"content": [entry]}
            if finish and self.tells_experts:
                start = params.get("routed_experts_prompt_start", 0)
                choice["routed_experts"] = packed(experts_for(prompt + ids)[start:])
            await send({"choices": [choice | versions(len(ids) if finish else 0)]})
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

    def _one_token(self):
        """As sampled with `top_k` 1."""
        top = [{"token_id": id, "logprob": p} for id, p in enumerate(TOP_TWO[self.logprobs_mode])]
        choice = {"token_ids": [0], "finish_reason": "length"}
        choice["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
        choice["sampling_mask"] = [[0]] if self.returns_masks else None
        choice["routed_experts"] = packed(experts_for([1, 2])) if self.tells_experts else None
        return web.json_response({"choices": [choice]})

    def stop(self):
        """As SIGTERM stops the Rust frontend. Clearing `is_dead` starts it again."""
        self._run(self._die(None))

    async def _die(self, response):
        await asyncio.sleep(0.05)
        self.is_dead = True
        for transport in self._open:
            transport.abort()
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
        elif isinstance(self.fault, list):
            await send({"choices": [{"index": 0, "token_ids": self.fault}]})
        elif self.fault != "clean end":
            await send({"error": {"message": "Refused", "code": self.fault}})
        return response
