"""POST alerts as JSON."""

import json
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from vadcli.errors import UsageError, VadError
from vadcli.notifications.delivery import DeliveryQueue
from vadcli.text import redact_url
from vadcli.video.urls import build_request, escape_url_password

_TIMEOUT_S = 5
_RETRY_DELAYS_S = (1, 2)
_HEADERS = {"Content-Type": "application/json"}
_CHAT_HOSTS = {"hooks.slack.com", "discord.com", "discordapp.com"}


class _RejectRedirects(HTTPRedirectHandler):
    """urllib would follow a redirect with a GET without a body, and report success."""

    def redirect_request(
        self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> None:
        raise HTTPError(req.full_url, code, "the URL redirects; use the final URL", headers, fp)


def validate_webhook_url(url: str) -> str:
    url = escape_url_password(url)
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError("--webhook must be an http:// or https:// URL")
    if parts.hostname in _CHAT_HOSTS:
        raise UsageError("Slack and Discord reject --webhook's JSON; pass the URL to --notify")
    return url


class Webhook(DeliveryQueue[dict[str, Any]]):
    def __init__(self, url: str) -> None:
        self._url, self._opener = validate_webhook_url(url), build_opener(_RejectRedirects)
        parts = urlsplit(self._url)
        name = redact_url(f"{parts.scheme}://{parts.netloc}")  # the path is often a secret
        super().__init__(f"webhook {name}", self._post_alert, _RETRY_DELAYS_S)

    def _post_alert(self, alert: dict[str, Any]) -> None:
        request = build_request(self._url, data=json.dumps(alert).encode(), headers=_HEADERS)
        try:
            self._opener.open(request, timeout=_TIMEOUT_S).close()
        except OSError as error:
            raise VadError(str(error)) from None
        except (HTTPException, ValueError) as error:  # their messages contain the URL
            raise VadError(type(error).__name__) from None
