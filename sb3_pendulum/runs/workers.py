"""Setup of worker processes. Each worker imports this module at startup, so it imports only the standard library."""

import gc
import os
import signal
from collections.abc import Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context, parent_process
from threading import Thread

_RENDER_MODULES = (
    "sb3_pendulum.evaluation.plots",
    "sb3_pendulum.render.video",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
)


def start_render_worker() -> Executor:
    """Start one process for plots and videos. It imports their libraries while the calling process trains."""
    # The child inherits the ignored SIGINT, so Ctrl-C during its startup prints no traceback.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        executor = ProcessPoolExecutor(1, get_context("spawn"))
        executor.submit(initialize_worker, _RENDER_MODULES)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return executor


def initialize_worker(module_names: Iterable[str]) -> None:
    """Make this worker process ignore Ctrl-C and exit with its parent, and import `module_names`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows processes do not inherit this.
    Thread(target=_wait_for_parent_and_exit, daemon=True).start()
    for module_name in module_names:
        import_module(module_name)
    gc.freeze()


def _wait_for_parent_and_exit() -> None:
    """Exit when the parent does. An orphaned worker would finish its task and then block forever."""
    parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
