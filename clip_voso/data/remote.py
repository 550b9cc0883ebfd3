"""Reading over HTTP, with bounded retries that carry on where the connection dropped."""

import io
import time
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from clip_voso.base.errors import VosoError

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.5
TIMEOUT_SECONDS = 30
PASSING_STATUSES = 408, 429, 500, 502, 503, 504


class Refused(VosoError):
    """The server has no such file, or will not hand it over."""


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://", "hf://"))


def shown(location: str) -> str:
    """A location without the password or signature that a URL may hold."""
    if not is_url(location):
        return location
    url = urlsplit(location)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


class Download(io.RawIOBase):
    """A URL as a stream of bytes. `hf://datasets/ORG/NAME/PATH` is fetched with the user's token."""

    def __init__(self, url: str) -> None:
        self.name = shown(url)
        self._url, self._headers = _hub_request(url) if url.startswith("hf://") else (url, {})
        self._response: requests.Response | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        for attempt in range(ATTEMPTS):
            try:
                if self._response is None:
                    self._connect()
                assert self._response is not None
                data = self._response.raw.read1(len(buffer))
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                # Only the kind of failure is kept: the message may quote the whole request.
                cause = str(error) if isinstance(error, requests.HTTPError) else type(error).__name__
                self._disconnect()
                if attempt < ATTEMPTS - 1:
                    time.sleep(FIRST_PAUSE_SECONDS * 2**attempt)
            else:
                buffer[: len(data)] = data
                self._position += len(data)
                return len(data)
        raise VosoError(f"{self.name}: the download failed {ATTEMPTS} times at byte {self._position} ({cause})")

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> None:
        headers = {**self._headers, "Accept-Encoding": "identity"}
        if self._position:
            headers["Range"] = f"bytes={self._position}-"
        self._response = response = requests.get(self._url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
        if response.status_code in PASSING_STATUSES:
            raise requests.HTTPError(f"HTTP {response.status_code}")
        if not response.ok:
            gated = self.name.startswith("hf://") and response.status_code in (401, 403)
            advice = "; accept the data set's terms and run `hf auth login`" if gated else ""
            raise Refused(f"{self.name}: HTTP {response.status_code}{advice}")
        seen = 0 if response.status_code == 206 else self._position  # Not every server honours a range.
        while seen:
            if not (skipped := len(response.raw.read(min(seen, 2**20)))):
                raise requests.ConnectionError
            seen -= skipped

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None


def _hub_request(url: str) -> tuple[str, dict[str, str]]:
    from huggingface_hub import get_token, hf_hub_url

    pieces = url.removeprefix("hf://").split("/", 3)
    if len(pieces) < 4 or pieces[0] != "datasets":
        raise VosoError(f"{url}: write hf://datasets/ORG/NAME/FILES for shards, or hf:ORG/NAME:SPLIT")
    name, _, revision = pieces[2].partition("@")
    address = hf_hub_url(f"{pieces[1]}/{name}", pieces[3], repo_type="dataset", revision=revision or None)
    return address, {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
