import io
import logging
from contextlib import closing

import pytest

from tests.helpers import ROOT, SAMPLE_MODEL_PATH, find_free_port, get_sample_path, wait_until
from tests.servers import NtfyServer
from vadcli.notifications.messages import Message
from vadcli.notifications.services import AppriseSender

MESSAGE = Message("Tür", "Tür <b>, 2026-03-14: too fast.", (ROOT / "docs/overlay.jpg").read_bytes())


def test_text_is_delivered_if_the_server_rejects_attachments():
    with (
        NtfyServer(allow_attachments=False) as ntfy,
        closing(AppriseSender(ntfy.url, 1)) as sender,
    ):
        sender.send(MESSAGE)
        (message,) = wait_until(lambda: ntfy.messages)
    assert (message["title"], message["message"]) == MESSAGE[:2]
    assert not {"attachment", "icon"} & message.keys()


def test_message_is_retried_after_an_outage_and_the_url_is_not_logged(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    root_log = io.StringIO()  # caplog also captures loggers that do not propagate
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(root_log)])
    ntfy = NtfyServer()
    with closing(AppriseSender(ntfy.url, 2)) as sender:
        sender.send(MESSAGE)
        wait_until(
            lambda: (
                "notify address 2 (ntfy), attempt 1 of 6: connection failed" in root_log.getvalue()
            )
        )
        with ntfy:
            (message,) = wait_until(lambda: ntfy.messages)
    assert message["attachment"]["size"] == len(MESSAGE.jpeg)
    assert "s3cret" not in root_log.getvalue()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--notify", "nfty://s3cret/s3cret"), "--notify: is not a valid Apprise URL"),
        (("--webhook", "https://hooks.slack.com/services/s3cret"), "pass the URL to --notify"),
        (("--webhook", "https://discord.com/api/webhooks/1/s3cret"), "to --notify"),
        ((f"ntfy://s3cret@127.0.0.1:{find_free_port()}/s3cret",), "unexpected extra argument"),
    ],
    ids=["unknown", "slack", "discord", "extra_argument"],
)
def test_invalid_url_is_rejected_without_being_printed(vad, options, expected_message):
    output = vad(
        "watch", get_sample_path("quiet"), "--model", SAMPLE_MODEL_PATH, *options, status=2
    ).output
    assert expected_message in output
    assert "s3cret" not in output
