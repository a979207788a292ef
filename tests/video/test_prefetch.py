import itertools
import threading

import pytest

from vadcli.video.prefetch import prefetch


def test_keyboard_interrupt_during_thread_start_joins_the_thread(monkeypatch):
    start, threads = threading.Thread.start, []

    def start_and_interrupt(thread):
        start(thread)
        threads.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt), prefetch(itertools.count(), 2):
        pass
    assert [thread.is_alive() for thread in threads] == [False]
