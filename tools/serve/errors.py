"""Failures, in the form that OpenAI's clients know."""

from __future__ import annotations

from typing import Any

from starlette.exceptions import HTTPException

from npuc.ir.diagnostics import InputError, NpucError
from npuc.ir.options import OptionError, flag_name
from npuc.runtime.decoding import ContextError
from npuc.tools.assistant.constraints import SchemaError
from npuc.tools.running.reading import TooLongError
from npuc.tools.running.reply import InvalidReplyError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_CODES: dict[type, str] = {
    ContextError: "context_length_exceeded",
    TooLongError: "context_length_exceeded",
    SchemaError: "invalid_schema",
    InvalidReplyError: "schema_not_met",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: BaseException, is_clients: bool = False) -> ApiError:
        """Bad input is the client's fault while its request is read, and later the bundle's."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return ApiError(error.status_code, error.detail)
        if not isinstance(error, NpucError):
            return ApiError(500, "the server failed; its log has the cause")
        cause = error.diagnostics[0]
        code = _CODES.get(type(error))
        status = 400 if code or (is_clients and isinstance(error, InputError)) else 500
        message, param = "; ".join([cause.message, *cause.help]), None
        if isinstance(error, OptionError):
            message, param = message.replace(flag_name(error.field), error.field), error.field
        return ApiError(status, message, param, code)

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
