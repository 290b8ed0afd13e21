"""Runs commands on the engine in this process through vLLM's own routes, with no socket."""

from typing import Any

import httpx
from fastapi import FastAPI
from vllm.entrypoints.rl.factories import register_rl_api_routers
from vllm.entrypoints.serve import register_vllm_dev_api_routers
from vllm.entrypoints.serve.checkpoint.api_router import attach_router as register_checkpoints

from tokenway.core.errors import CommandFailed
from tokenway.engines.control import Command, result_of


class Routes:
    def __init__(self, llm: Any) -> None:
        app = FastAPI()
        app.state.engine_client, app.state.vllm_config = llm, llm.vllm_config
        register_vllm_dev_api_routers(app)
        register_rl_api_routers(app)
        if llm.model_config.enable_sleep_mode:
            register_checkpoints(app)
        self._transport = httpx.ASGITransport(app)

    async def send(self, command: Command) -> Any:
        body = command.post_body
        method, url = "GET" if body is None else "POST", f"http://engine{command.target}"
        try:
            reply = await self._transport.handle_async_request(
                httpx.Request(method, url, json=body)
            )
        except Exception as error:  # The engine's process sends any failure as a bare Exception.
            raise CommandFailed(f"{str(error).rstrip('.')}.", 500) from None
        return result_of(reply.status_code, reply.json() if await reply.aread() else None)
