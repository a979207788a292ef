"""Run functions in daemon threads, which unlike an executor's threads do not block exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def run_in_background[**P](
    function: Callable[P, None], *args: P.args, **kwargs: P.kwargs
) -> Future[None]:
    future: Future[None] = Future()

    def run() -> None:
        try:
            function(*args, **kwargs)
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
