import math
from datetime import datetime, timedelta

from vadcli.notifications.debouncing import NotificationDebouncer
from vadcli.notifications.heartbeats import HeartbeatMonitor
from vadcli.notifications.messages import Notification, build_message

START_TIME = datetime(2026, 3, 14, 21, 30).astimezone()


def make_notification(second, camera="gate", description="too fast", score=1.0):
    return Notification(
        camera, START_TIME + timedelta(seconds=second), description, score, camera.encode()
    )


def simulate_messages(*notifications):
    """Return the messages by send time, if each notification is added at its event time."""
    debouncer, sent = NotificationDebouncer(), {}
    for second in range(1000):
        for notification in notifications:
            if notification.time == START_TIME + timedelta(seconds=second):
                debouncer.add(notification, second)
        if due := debouncer.pop_due(second):
            sent[second] = build_message(due)
    return sent


def test_burst_is_one_message_sent_at_its_start():
    assert simulate_messages(*map(make_notification, (0, 3, 9, 20))) == {
        1: ("gate", "gate, 2026-03-14 21:30:00: too fast.", b"gate")
    }


def test_other_camera_other_reason_and_later_event_are_not_suppressed():
    sent = simulate_messages(
        make_notification(0),
        make_notification(5, "yard"),
        make_notification(9, description="wrong direction"),
        make_notification(31),
    )
    assert list(sent) == [1, 6, 10, 32]


def test_simultaneous_events_are_one_message_with_the_highest_scoring_image():
    (message,) = simulate_messages(
        make_notification(0), make_notification(0), make_notification(1, "yard", score=3)
    ).values()
    assert (message.title, message.jpeg) == ("yard, gate", b"yard")
    assert message.body.splitlines() == [
        "yard, 2026-03-14 21:30:01: too fast.",
        "gate, 2026-03-14 21:30:00: too fast, 2 times until 2026-03-14 21:30:00.",
    ]


def test_long_burst_is_summarized_every_five_minutes_and_at_its_end():
    sent = simulate_messages(*map(make_notification, range(0, 410, 10)))
    assert list(sent) == [1, 301, 431]
    assert "30 times" in sent[301].body
    assert list(simulate_messages(*map(make_notification, range(0, 330, 5)))) == [1, 301, 356]
    assert "10 times until 2026-03-14 21:36:40" in sent[431].body


def test_events_hours_apart_that_arrive_together_are_all_flushed():
    debouncer = NotificationDebouncer()
    for hour in range(3):
        debouncer.add(make_notification(3600 * hour), 2 * hour)
    assert len(debouncer.pop_due(math.inf)) == 3


def test_long_message_is_truncated_and_control_characters_are_escaped():
    message = build_message([make_notification(0, f"cam\x1b{index}") for index in range(50)])
    assert message.body.endswith("And 38 more.")
    assert "\x1b" not in message.body + message.title


def test_offline_and_online_transitions_are_each_notified_once():
    monitor, transitions = HeartbeatMonitor(), []
    for second in range(600):
        if second in (0, 50, 100, 400) or second > 400:
            monitor.record_heartbeat("gate", second, interval_s=0)
        if second % 300 == 0:
            monitor.record_heartbeat("yard", second, interval_s=300)
        transitions += [
            (second, notification.camera, notification.description)
            for notification in monitor.poll_transitions(second)
        ]
    assert transitions == [(160, "gate", "the camera is gone"), (400, "gate", "the camera is back")]
