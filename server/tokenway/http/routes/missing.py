"""What a request is told if no route takes it: that there is none, or that its method is wrong."""

import re

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from tokenway.core.errors import MethodNotAllowed, NotFound, TokenwayError
from tokenway.http.json_response import error_response

_LONGEST_PATH = 200
_NO_STORED_CHATS = "Chat completions are not stored. Use /v1/responses, or record sessions."
_BESIDE_OURS = {
    "GET /v1/chat/completions": _NO_STORED_CHATS,
    "DELETE /v1/models/.+": "Only the server's configuration says which models it has.",
}
"""OpenAI's routes whose paths we have for another method."""
_ADVICE = {
    "chat/completions/": _NO_STORED_CHATS,
    "responses/[^/]+/cancel": "To stop a response, close the connection of its request.",
    "conversations": "Use `previous_response_id` on /v1/responses, or send the whole history.",
    "(assistants|threads|agents|chatkit|realtime|live)": "Use /v1/responses.",
    "(files|uploads)": "Send a file in the message itself, as a data: URL.",
    "batches": "Run a batch file with `tokenway batch`.",
    "vector_stores": "Make vectors with /v1/embeddings, and keep them in a store of your own.",
    "(containers|skills)": "Run tools in the client.",
    "(audio|images|videos)": "This server's models write only text.",
    "moderations": "Serve a model that moderates, and ask it on /v1/chat/completions.",
    "fine_tuning": "Train elsewhere, and serve the result as a model or with --lora-modules.",
    "organization/(usage|costs)": "Use GET /v1/usage.",
    "(organization|projects)": "Keys and their quotas are set in the file of --config.",
}
"""By the start of a path below /v1/."""


class _NoWebSocket(TokenwayError):
    status = 426  # On this one, Codex goes on over HTTP at once.
    code = "websocket_not_supported"


def no_such_route(method: str, path: str, advice: str | None = None) -> NotFound:
    known = (text for start, text in _ADVICE.items() if re.search(f"/v1/{start}", path))
    advice = advice or next(known, "/docs lists those that it has.")
    shown = f"{method} {path[:_LONGEST_PATH]}"
    return NotFound(f"There is no such route. This server does not have {shown}. {advice}")


def _fixed_routes(request: Request) -> list[Route]:
    path = request.scope["path"]
    return [each for each in request.app.routes if each.path == path and not each.param_convertors]


def refuse_fixed_path(request: Request) -> None:
    """For a route with an id in its path: in /v1/responses/compact, `compact` is none."""
    if _fixed_routes(request):
        raise HTTPException(405)


def _refusal(request: Request, methods: str) -> TokenwayError:
    method, path = request.method, request.scope["path"]
    if not methods:
        return no_such_route(method, path)
    if request.headers.get("upgrade", "").lower() == "websocket":
        return _NoWebSocket(f"This server has no WebSocket. Use {methods} on this path.")
    for route, advice in _BESIDE_OURS.items():
        if re.fullmatch(route, f"{method} {path}"):
            return no_such_route(method, path, advice)
    return MethodNotAllowed(f"This route takes {methods}, and not {method}.")


def add_handler(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, _: Exception) -> Response:
        path = request.scope["path"]
        routes = _fixed_routes(request) or [
            route for route in request.app.routes if route.path_regex.match(path)
        ]
        methods = ", ".join(sorted({method for route in routes for method in route.methods or ()}))
        response = error_response(path, error := _refusal(request, methods))
        if isinstance(error, MethodNotAllowed):
            response.headers["allow"] = methods
        return response
