"""Files of a Hugging Face repository. Its client is slow to import, so folders never load it."""

from http import HTTPStatus
from pathlib import Path

from moeserve.errors import CheckpointError


def cached(model: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(model, name, revision=commit)
    return Path(path) if isinstance(path, str) else None


def may_have(model: str, commit: str, name: str) -> bool:
    """Asks once. Without a network, `download` would keep trying for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        get_hf_file_metadata(hf_hub_url(model, name, revision=commit))
    except HfHubHTTPError as error:
        return error.response.status_code != HTTPStatus.NOT_FOUND
    except Exception:  # out of reach, in its HTTP library's words
        return False
    return True


def download(model: str, revision: str, name: str) -> Path | None:
    """None if the repository has no such file, or if offline, the cache."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except EntryNotFoundError:
        return None
    except Exception as error:  # the client lets its HTTP library's errors through
        raise _failure(model, name, error) from error


def read_range(
    model: str, commit: str, name: str, start: int, size: int
) -> tuple[bytes, int] | None:
    """The bytes and the whole file's size; None if the repository has no such file."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

    url = hf_hub_url(model, name, revision=commit)
    headers = build_hf_headers() | {
        "Range": f"bytes={start}-{start + size - 1}",
        "Accept-Encoding": "identity",
    }
    try:
        with http_stream_backoff("GET", url, headers=headers, timeout=30) as response:
            if response.status_code == HTTPStatus.NOT_FOUND:
                return None
            hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise ValueError("the server does not answer range requests; use a folder")
            return response.read(), int(response.headers["Content-Range"].rpartition("/")[2])
    except Exception as error:
        raise _failure(model, name, error) from error


def _failure(model: str, name: str, error: Exception) -> CheckpointError:
    reason = " ".join(str(error).split())
    return CheckpointError(f"{name} of {model} cannot be fetched from Hugging Face: {reason}")
