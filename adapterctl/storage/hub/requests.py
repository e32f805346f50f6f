"""What every request to the Hub carries, and what its failures mean."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from adapterctl.errors import AdapterctlError, Code, InputError

_TIMEOUT_SECONDS = 30


def make_request_options(headers: dict[str, str]) -> dict[str, Any]:
    headers = build_hf_headers() | headers
    return {"headers": headers, "follow_redirects": True, "timeout": _TIMEOUT_SECONDS}


@contextlib.contextmanager
def explain_hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except AdapterctlError:
        raise
    except hub_errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is a gated model",
            code=Code.HUB_GATED,
            hint=f"Accept its terms on the Hub, then {login}.",
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repo} has no revision {revision}",
            code=Code.HUB_REVISION,
            hint="Name a branch, tag or commit that exists.",
        ) from error
    except Exception as error:
        # The HTTP client differs between releases of huggingface_hub, and so do its exceptions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, hub_errors.HFValidationError):
            raise InputError(
                f"{repo} is not a local path, nor a Hub model that you can read",
                code=Code.NOT_FOUND,
                hint=f"Check the spelling. If it is private, {login}.",
            ) from error
        if isinstance(error, OSError) and error.filename:
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if hub.constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set"
        raise InputError(
            f"{repo} is not a local path, and could not be fetched from the Hub: {cause}",
            code=Code.HUB_UNREACHABLE,
            hint="Check the path and the connection, then try again; or pass a local copy.",
        ) from error
