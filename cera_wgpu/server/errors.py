"""Failures, as HTTP statuses with a message."""

import logging
import traceback
from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse

from cera_wgpu.errors import DeviceError, Error
from cera_wgpu.llm import ContextError

Json = dict[str, Any]
ErrorShape = Callable[["Refusal"], Json]

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class Refusal(Exception):
    """A request that ends with an HTTP error. `param` names the field that is at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.param, self.code = status, param, code
        self.type = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")

    def response(self, shape: ErrorShape) -> JSONResponse:
        headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(self.status)
        return JSONResponse(shape(self), self.status, headers)


def openai_error(error: Refusal) -> Json:
    return {"error": {"message": str(error), "type": error.type, "param": error.param, "code": error.code}}


def refusal(error: BaseException, status: int = 400) -> Refusal:
    """Returns the reply to an error. `status` is for the library's own errors, which name their cause."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextError):  # clients shorten their history when they find these words
        return Refusal(400, f"prompt is too long: {error}", code="context_length_exceeded")
    if isinstance(error, Error):
        return Refusal(503 if isinstance(error, DeviceError) else status, str(error))
    # The error's text could quote a prompt, so only its place is logged.
    place = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("cera_wgpu").error("a request failed with %s:\n%s", type(error).__name__, place)
    return Refusal(500, f"the server failed with {type(error).__name__}; its log says where")
