"""Failures, in the shape that OpenAI's clients read."""

import logging
import traceback
from typing import Any

from starlette.responses import JSONResponse

from cera_wgpu.errors import DeviceError, Error
from cera_wgpu.llm.prompts import ContextError

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}


class Refusal(Exception):
    """A request that ends with an HTTP error."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)


def refusal(error: BaseException, status: int = 400) -> Refusal:
    """Returns the reply to an error. `status` is for the library's own errors, which name their cause."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ContextError):
        return Refusal(400, str(error), code="context_length_exceeded")
    if isinstance(error, Error):
        return Refusal(503 if isinstance(error, DeviceError) else status, str(error))
    # The error's text could quote a prompt, so only its place is logged.
    place = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("cera_wgpu").error("a request failed with %s:\n%s", type(error).__name__, place)
    return Refusal(500, f"the server failed with {type(error).__name__}; its log says where")
