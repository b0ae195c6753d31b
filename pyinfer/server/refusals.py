"""Errors in OpenAI's shape, and the checks that come before any route."""

import hmac
import ipaddress
import json
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request
from starlette.exceptions import HTTPException

from ..errors import ContextOverflowError, DeviceError, InputError, ModelError, NumericalError

MOST_BODY_BYTES = 8 << 20
KINDS = [
    (ContextOverflowError, 400, "context_length_exceeded"),
    (InputError, 400, None),
    (ModelError, 400, "unsupported_by_model"),
    (NumericalError, 500, "numerical_error"),
    (DeviceError, 503, "device_error"),
]


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(status, message)
        self.code = code


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status, code = next(((status, code) for kind, status, code in KINDS if isinstance(error, kind)), (500, None))
    message = str(error)
    if isinstance(error, HTTPException):
        status, code, message = error.status_code, getattr(error, "code", None), error.detail
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


def check_caller(request: Request, api_key: str | None, on_loopback: bool) -> None:
    """On loopback, a web page that the user merely visits must not be able to call, also not under a name of its own
    that it points at this machine."""
    headers = request.headers
    if on_loopback and not (
        _is_local(f"//{headers.get('host', '')}") and _is_local(headers.get("origin", "//localhost"))
    ):
        raise Refusal(
            403, "this server answers only requests for a loopback host, and from no other origin", "forbidden"
        )
    offered = headers.get("authorization", "").removeprefix("Bearer ").encode("latin-1")
    if api_key and not request.scope["path"].endswith("/health") and not hmac.compare_digest(offered, api_key.encode()):
        raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")


async def read_json(request: Request) -> dict[str, Any]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise Refusal(413, f"a request may have at most {MOST_BODY_BYTES >> 20} MiB", "request_too_large")
    try:
        read = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None
    if not isinstance(read, dict):
        raise InputError("the request must be a JSON object")
    return {key: value for key, value in read.items() if value is not None}
