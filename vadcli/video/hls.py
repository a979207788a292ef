"""Fetch HLS over HTTPS for FFmpeg, which does not apply its TLS options to segment requests."""

import io
import logging
import re
import ssl
from collections.abc import Mapping
from http.client import HTTPException
from urllib.parse import urljoin
from urllib.request import urlopen

from vadcli.errors import VadError, wrap_errors
from vadcli.video.urls import build_request

log = logging.getLogger(__name__)
_PLAYLIST_URI = re.compile(r'^[^#\s]\S*|(?<=URI=")[^"]+', re.MULTILINE)


class HlsFetcher:
    """An `io_open` callback for `av.open`."""

    def __init__(self, name: str, insecure: bool, timeout_s: float) -> None:
        """`name` replaces every URL in messages, because a segment's path may contain a token."""
        self._name, self._timeout_s = name, timeout_s
        self._is_first_request = True
        self._tls_context = ssl.create_default_context()
        if insecure:
            self._tls_context.check_hostname = False
            self._tls_context.verify_mode = ssl.CERT_NONE

    def __call__(self, url: str, flags: int, options: Mapping[str, str]) -> io.BytesIO:
        """Return a playlist or segment. After the first request, a failure gives no data."""
        is_first_request, self._is_first_request = self._is_first_request, False
        try:
            return io.BytesIO(self._fetch(url, options))
        except VadError as error:
            if is_first_request:
                raise
            # FFmpeg would ignore an exception, and PyAV would print its traceback.
            log.warning("%s", error)
            return io.BytesIO()

    def _fetch(self, url: str, options: Mapping[str, str]) -> bytes:
        if not url.startswith(("https://", "http://")):
            raise VadError(f"{self._name}: a playlist may contain only http:// and https:// URLs")
        with wrap_errors(self._name, HTTPException, ValueError):
            request = build_request(url)
            if "end_offset" in options:
                start, end = options["offset"], int(options["end_offset"])
                request.add_header("Range", f"bytes={start}-{end - 1}")
            with urlopen(request, timeout=self._timeout_s, context=self._tls_context) as response:
                content: bytes = response.read()
            if content.startswith(b"#EXTM3U") and response.url != request.full_url:
                # FFmpeg would resolve relative URIs against the URL before the redirect.
                playlist = content.decode()
                content = _PLAYLIST_URI.sub(
                    lambda uri: urljoin(response.url, uri[0]), playlist
                ).encode()
        return content
