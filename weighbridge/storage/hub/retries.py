"""Asking the Hub again, when it is busy or has a passing fault."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

Result = TypeVar("Result")

_WAITS = (1, 2, 4, 8)
# A transfer may have run for hours, so it outlasts a longer fault.
_CONTENT_WAITS = (*_WAITS, 15, 30, 60)
# What a signed link answers once it has expired. Asking the Hub again gives a new one.
_EXPIRED, _NEW_LINKS = (400, 401, 403, 410), 3
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT_SECONDS = 300


def retried(request: Callable[[], Result], is_content: bool = False) -> Result:
    """After a 408, a 429 or a 5xx, waits as `Retry-After` says, or else longer each time."""
    links = _NEW_LINKS if is_content else 0
    for default in _CONTENT_WAITS if is_content else _WAITS:
        try:
            return request()
        except Exception as error:
            response = _response_of(error)
            if links and response is not None and _has_expired(response):
                links -= 1
            elif busy_response(error) is None:
                raise
            wait = _retry_after(response.headers.get("Retry-After", ""), default)
            if wait > _LONGEST_WAIT_SECONDS:
                raise
        time.sleep(wait)
    return request()


def busy_response(error: BaseException) -> Any:
    response = _response_of(error)
    is_busy = response is not None and (response.status_code in (408, 429) or response.status_code >= 500)
    return response if is_busy else None


def _has_expired(response: Any) -> bool:
    """The Hub's own refusals, such as that of a gated model, carry an error code."""
    return response.status_code in _EXPIRED and "X-Error-Code" not in response.headers


def _response_of(error: BaseException | None) -> Any:
    """The answer behind an error, which the library may have wrapped in another."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response
        error = error.__cause__
    return None


def _retry_after(header: str, default: float) -> float:
    """The header gives seconds or a date."""
    with suppress(ValueError):
        return max(int(header), 0)
    with suppress(ValueError):
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return default
