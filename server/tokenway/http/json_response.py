"""A response that is JSON, of any size."""

from typing import Any

from fastapi import Response

from tokenway.protocols.long_json import dumps_long


def json_response(payload: Any) -> Response:
    return Response(dumps_long(payload), media_type="application/json")
