"""The Hub library's errors, as ours."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage.hub.retries import busy_response


@contextmanager
def hub_errors(label: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except WeighbridgeError:
        raise
    except errors.GatedRepoError as error:
        raise WeighbridgeError(
            f"{label}: the repository is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise WeighbridgeError(f"{label}: the repository has no such revision") from error
    except errors.RepositoryNotFoundError as error:
        raise WeighbridgeError(
            f"{label}: no such local path, and no such Hub repository. If it is private, run `hf auth login`."
        ) from error
    except errors.DisabledRepoError as error:
        raise WeighbridgeError(f"{label}: the Hub has disabled this repository") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WeighbridgeError(
                f"{label}: the Hub cache has no space left. Move it with HF_HOME, or convert with --stream."
            ) from error
        if (response := busy_response(error)) is not None:
            raise WeighbridgeError(
                f"{label}: the Hub keeps answering with HTTP {response.status_code}. Run again later. "
                "To use a cached copy, name its commit (org/name@COMMIT) or set HF_HUB_OFFLINE=1."
            ) from error
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise WeighbridgeError(
            f"{label}: no such local path, and it could not be fetched from the Hub: {cause}"
        ) from error
