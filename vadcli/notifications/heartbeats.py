"""Detect when a camera goes offline and when it comes back online."""

from datetime import datetime

from vadcli.notifications.messages import Notification
from vadcli.video.timestamps import add_seconds

OFFLINE_TIMEOUT_S = 60.0


class HeartbeatMonitor:
    """Times are monotonic seconds."""

    def __init__(self) -> None:
        self._heartbeats: dict[str, tuple[float, float]] = {}
        self._offline_cameras: set[str] = set()

    def record_heartbeat(self, camera: str, now: float, interval_s: float) -> None:
        """`interval_s` is the expected time until the camera's next heartbeat."""
        self._heartbeats[camera] = now, interval_s

    def poll_transitions(self, now: float) -> list[Notification]:
        """Return a notification for each camera whose state has changed since the last call."""
        notifications = []
        for camera, (received_at, interval_s) in self._heartbeats.items():
            is_offline = now - received_at >= interval_s + OFFLINE_TIMEOUT_S
            if is_offline != (camera in self._offline_cameras):
                self._offline_cameras ^= {camera}
                description = "the camera is gone" if is_offline else "the camera is back"
                timestamp = add_seconds(datetime.now(), received_at - now)
                notifications.append(Notification(camera, timestamp, description))
        return notifications
