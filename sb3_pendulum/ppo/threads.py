"""Thread limits for small networks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from threadpoolctl import threadpool_limits


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch and BLAS to one thread, and restore their thread counts on exit."""
    thread_count = th.get_num_threads()
    th.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        th.set_num_threads(thread_count)
