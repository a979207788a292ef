"""Send messages through Apprise. Any part of a URL may be a secret, so none is logged."""

import logging
import re

from apprise import Apprise, AppriseAsset, NotifyFormat
from apprise.attachment.memory import AttachMemory

from vadcli.errors import UsageError, VadError
from vadcli.notifications.delivery import DeliveryQueue
from vadcli.notifications.messages import Message

_RETRY_DELAYS_S = (1, 5, 30, 120, 300)
"""Long enough in total for a router to restart."""
_ASSET = AppriseAsset(app_id="vad", app_desc="vad", image_url_mask="", image_url_logo="")
"""Disables Apprise's icons, which the receiving device would download from the web."""

logging.getLogger("apprise").propagate = False  # its log records contain URLs


def create_apprise_client(url: str) -> Apprise:
    client = Apprise(asset=_ASSET)
    if not client.add([url]):
        raise UsageError(
            "is not a valid Apprise URL, such as ntfys://HOST/TOPIC; "
            "see https://appriseit.com/services/"
        )
    return client


class AppriseSender(DeliveryQueue[Message]):
    def __init__(self, url: str, ordinal: int) -> None:
        """`ordinal` is the one-based position of `url`, which identifies it in warnings."""
        self._client = create_apprise_client(url)
        name = f"notify address {ordinal} ({self._client[0].service_name})"
        super().__init__(name, self._send_message, _RETRY_DELAYS_S)

    def _send_message(self, message: Message) -> None:
        """Fall back to text only if the server rejects the image."""
        images = [AttachMemory(message.jpeg, "event.jpg", "image/jpeg")] if message.jpeg else []
        for attachment in (*images, None):
            result = self._client.notify(
                message.body, message.title, body_format=NotifyFormat.TEXT, attach=attachment
            )
            if result:
                return
            log_text = " ".join(map(str, result.logs()))
            if "connection error" in log_text.lower():
                raise VadError("connection failed")
        status = re.search(r"error=(\d{3})\b", log_text)
        raise VadError(f"rejected with status {status[1]}" if status else "delivery failed")
