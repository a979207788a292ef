"""Limit the thread pools of torch, OpenCV and BLAS."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import cv2
import numpy as np
from threadpoolctl import ThreadpoolController


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit torch, OpenCV and BLAS to one thread, which is fastest for patches and small images.

    torch is limited only if it has been imported, as loading a model that needs it does.
    """
    # Freeing a block this large raises glibc's mmap threshold, so later buffers reuse the heap.
    np.empty(30_000_000, np.uint8)
    with ExitStack() as stack:
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        cv2.setNumThreads(1)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        # Idle BLAS threads of NumPy would busy-wait.
        stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        yield


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
