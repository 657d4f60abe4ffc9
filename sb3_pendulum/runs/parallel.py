"""Training several seeds in parallel, in local processes or on a Dask cluster."""

import signal
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

from joblib import cpu_count
from pebble import ProcessExpired, ProcessPool

from sb3_pendulum.ppo.threads import use_single_thread
from sb3_pendulum.runs.run_directory import StoredRun
from sb3_pendulum.runs.training_job import Job
from sb3_pendulum.runs.workers import initialize_worker

#: How often a job is submitted if its worker process exits unexpectedly.
MAX_ATTEMPTS = 3
#: Dask also reschedules a job by itself. The second attempt is for a job that shared a worker with a crashing job.
_MAX_DASK_ATTEMPTS = 2
_DASK_TIMEOUT_SECONDS = 10


class SeedResult(NamedTuple):
    """The run of one seed and its warnings. After an error, `run` is None and `messages` holds the error."""

    seed: int
    run: StoredRun | None
    messages: list[str]


class _Backend(NamedTuple):
    """Where jobs run. A future fails with one of `crash_errors` if its worker process exited."""

    submit_job: Callable[[Job], Future[SeedResult]]
    worker_count: int
    crash_errors: tuple[type[Exception], ...]
    max_attempts: int


def run_seeds(jobs: list[Job], workers: int | None = None, scheduler: str | None = None) -> Iterator[SeedResult]:
    """Run `jobs` on one core each, and yield their results in order of completion. A failure affects only its job.

    Args:
        jobs: One job for each seed.
        workers: The maximum number of local processes. The default is the number of cores.
        scheduler: The address of a Dask scheduler, to use in place of local processes.
    """
    worker_count = min(len(jobs), workers or cpu_count())
    with _open_local_backend(worker_count) if scheduler is None else _open_dask_backend(scheduler) as backend:
        pending = deque((job, 1) for job in jobs)
        running: dict[Future[SeedResult], tuple[Job, int]] = {}
        while pending or running:
            # No job is queued behind another, so a crash counts against the job that was running.
            while pending and len(running) < backend.worker_count:
                job, attempt = pending.popleft()
                running[backend.submit_job(job)] = job, attempt
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, attempt = running.pop(future)
                if not isinstance(future.exception(), backend.crash_errors):
                    yield future.result()
                elif attempt < backend.max_attempts:
                    pending.appendleft((job, attempt + 1))
                else:
                    message = f"the worker process for seed={job.seed} exited unexpectedly in all {attempt} attempts"
                    yield SeedResult(job.seed, None, [message])


@contextmanager
def _open_local_backend(worker_count: int) -> Iterator[_Backend]:
    """Yield a backend of `worker_count` processes, which are terminated on exit."""
    pool: ProcessPool | None = None

    def submit_job(job: Job) -> Future[SeedResult]:
        nonlocal pool
        # Pebble replaces a worker that exits, but breaks the pool if no job was running at that time.
        if pool is None or not pool.active:
            cleanup.close()
            # Workers import this module first. Otherwise they would load torch while they hold the task queue's lock.
            pool = ProcessPool(
                worker_count, initializer=initialize_worker, initargs=[[__name__]], context=get_context("spawn")
            )
            cleanup.callback(pool.join)
            cleanup.callback(pool.stop)
        return pool.schedule(_run_interruptible_job, [job])

    with ExitStack() as cleanup:
        yield _Backend(submit_job, worker_count, (ProcessExpired, BrokenExecutor), MAX_ATTEMPTS)


@contextmanager
def _open_dask_backend(scheduler: str) -> Iterator[_Backend]:
    """Yield a backend for the cluster at the address `scheduler`, once it has a worker."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise ImportError('--scheduler needs Dask: install this package with its "dask" extra') from None
    with Client(scheduler, timeout=_DASK_TIMEOUT_SECONDS) as client:
        client.wait_for_workers(1)
        submit_job = partial(client.get_executor(pure=False).submit, _run_job)
        yield _Backend(submit_job, sum(client.nthreads().values()), (KilledWorker,), _MAX_DASK_ATTEMPTS)


def _run_interruptible_job(job: Job) -> SeedResult:
    """Run `job` so that the pool's SIGTERM raises `KeyboardInterrupt`, which removes the job's temporary files."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run_job(job)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run_job(job: Job) -> SeedResult:
    with warnings.catch_warnings(record=True) as caught_warnings, use_single_thread():
        try:
            return SeedResult(job.seed, job.run(), [str(warning.message) for warning in caught_warnings])
        except Exception as error:
            return SeedResult(job.seed, None, [str(error) or type(error).__name__])
