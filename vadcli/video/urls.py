"""Parse and check user-provided camera and webhook URLs."""

import re
import socket
import ssl
from base64 import b64encode
from typing import Any
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request

from vadcli.errors import UsageError

_TLS_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443}
_AUTHORITY = re.compile(r"(.*@)?(\[.*\]|[^:]+)(:\d+)?")


def is_stream(source: str) -> bool:
    """Return whether `source` is a URL or a webcam index, as opposed to a path."""
    return "://" in source or source.isdecimal()


def escape_url_password(url: str) -> str:
    """Percent-encode the credentials in `url`.

    An unescaped #, / or ? would end the authority, and part of the password would be sent to
    another host.
    """
    scheme, separator, remainder = url.partition("://")
    userinfo, _, location = remainder.rpartition("@")
    head, *tail = re.split(r"([#/?])", userinfo, maxsplit=1)
    if not tail or ":" not in re.sub(r"^\[.*\]", "", head):
        return url
    delimiter, after_delimiter = tail
    if delimiter != "#" and (_AUTHORITY.fullmatch(head) or "@" in after_delimiter):
        raise UsageError(
            "cannot determine where the password in the URL ends; write / as %2F and ? as %3F "
            "in a password, and @ as %40 after the host"
        )
    return f"{scheme}{separator}{quote(userinfo, safe=':%', errors='surrogateescape')}@{location}"


def build_request(url: str, **request_options: Any) -> Request:
    """Move the credentials in `url` to a header, as urllib requires. Redirects do not get it."""
    parts = urlsplit(url)
    userinfo, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl(), **request_options)
    if userinfo:
        token = b64encode(unquote(userinfo).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request


def diagnose_certificate(url: str, timeout_s: float) -> str | None:
    """Return the certificate verification error, which FFmpeg reports only as an I/O error."""
    try:
        parts = urlsplit(url)
        if parts.scheme in _TLS_PORTS:
            host, port = parts.hostname, parts.port or _TLS_PORTS[parts.scheme]
            with socket.create_connection((host, port), timeout_s) as connection:
                ssl.create_default_context().wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        return error.verify_message.rstrip(".")
    except (OSError, ValueError):
        pass
    return None
