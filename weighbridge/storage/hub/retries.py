"""Asking the Hub again, when it is busy or has a passing fault."""

import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

Result = TypeVar("Result")

ATTEMPTS = 5
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT_SECONDS = 300


def retried(request: Callable[[], Result]) -> Result:
    """After a 429 or a 5xx, waits as `Retry-After` says, or else for 1, 2, 4 and 8 seconds."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            response = busy_response(error)
            if response is None:
                raise
            wait = _retry_after(response.headers.get("Retry-After", ""), 2**attempt)
            if wait > _LONGEST_WAIT_SECONDS:
                raise
        time.sleep(wait)
    return request()


def busy_response(error: BaseException | None) -> Any:
    """The 429 or 5xx behind an error, which the library may have wrapped in another."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None and (response.status_code == 429 or response.status_code >= 500):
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
