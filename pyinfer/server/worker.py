"""The one thread that generates for all requests."""

import asyncio
import copy
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..errors import Error
from ..generation.job import Job, Output
from ..model import Model
from .refusals import Refusal

TURN_SECONDS = 0.02  # a fast device takes several steps in it, and spares Python the work of each
MOST_JOBS = 1024  # running and waiting


@dataclass(frozen=True)
class News:
    choice: int
    output: Output
    """A copy, as it stood."""
    error: Exception | None = None


class Ticket:
    """A request's jobs, and what has become of them."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.came = jobs, time.monotonic()
        self.news: asyncio.Queue[News] = asyncio.Queue()
        self.loop = asyncio.get_running_loop()


class Worker:
    def __init__(self, model: Model) -> None:
        self._batch = model._batch()
        self._owners: dict[Job, tuple[Ticket, int]] = {}
        self._joining: deque[Ticket] = deque()
        self._leaving: deque[Ticket] = deque()
        self._wake = threading.Event()
        self._stopping = False
        self._open_jobs = 0
        self.metrics = registry = CollectorRegistry()
        self._prompt_tokens = Counter("pyinfer_prompt_tokens", "Prompt tokens of finished jobs", registry=registry)
        self._cached_tokens = Counter("pyinfer_cached_tokens", "Those that were in a cache", registry=registry)
        self._new_tokens = Counter("pyinfer_generated_tokens", "Tokens generated", registry=registry)
        self._ended = Counter("pyinfer_jobs", "Jobs, by how they ended", ["reason"], registry=registry)
        self._first_token = Histogram("pyinfer_first_token_seconds", "From a request to a token", registry=registry)
        Gauge("pyinfer_running_jobs", "Jobs in the batch", registry=registry).set_function(
            lambda: len(self._batch.running)
        )
        Gauge("pyinfer_waiting_jobs", "Jobs in the queue", registry=registry).set_function(
            lambda: len(self._batch.waiting)
        )
        self._thread = threading.Thread(target=self._work, name="pyinfer server", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join()

    def submit(self, jobs: Sequence[Job]) -> Ticket:
        """Each ticket must be closed."""
        if self._open_jobs + len(jobs) > MOST_JOBS:
            raise Refusal(429, f"the server already has {self._open_jobs} jobs, and takes {MOST_JOBS}", "queue_full")
        self._open_jobs += len(jobs)
        self._joining.append(ticket := Ticket(jobs))
        self._wake.set()
        return ticket

    def close(self, ticket: Ticket) -> None:
        """Drops those of its jobs that are not done."""
        self._open_jobs -= len(ticket.jobs)
        self._leaving.append(ticket)
        self._wake.set()

    def _work(self) -> None:
        while not self._stopping:
            if not self._batch:
                self._wake.wait()
            self._wake.clear()
            try:
                self._turn()
            except Exception as error:  # the device has failed, which is every running job's loss
                if not isinstance(error, Error):
                    logging.getLogger("pyinfer.server").exception("generation failed")
                for job in list(self._batch.running or self._batch.waiting):
                    job.error = error if isinstance(error, Error) else Error(f"an internal error: {error!r}")
                    with suppress(Error):
                        self._batch.remove(job)
                    self._tell([job])

    def _turn(self) -> None:
        leaving = [self._leaving.popleft() for _ in range(len(self._leaving))]  # first, so that each has joined
        while self._joining:
            ticket = self._joining.popleft()
            self._owners |= {job: (ticket, choice) for choice, job in enumerate(ticket.jobs)}
            self._batch.waiting.extend(ticket.jobs)
        for job in (job for ticket in leaving for job in ticket.jobs if self._owners.pop(job, None)):
            self._batch.remove(job)
            self._ended.labels("abandoned").inc()
        if self._batch:
            before = {job: len(job.output.tokens) for job in self._batch.running}
            seconds = 0 if self._batch.waiting else TURN_SECONDS  # a first token should not wait, and more may join
            moved = [
                job
                for job, _ in self._batch.turn(seconds)
                if job.is_done or len(job.output.tokens) > before.get(job, 0)
            ]
            self._new_tokens.inc(sum(len(job.output.tokens) - before.get(job, 0) for job in moved))
            for job in moved:
                if not before.get(job):
                    self._first_token.observe(time.monotonic() - self._owners[job][0].came)
            self._tell(moved)

    def _tell(self, jobs: Sequence[Job]) -> None:
        deliveries = defaultdict(list)
        for job in jobs:
            ticket, choice = self._owners.pop(job) if job.is_done else self._owners[job]
            deliveries[ticket.loop].append((ticket, News(choice, copy.copy(job.output), job.error)))
            if job.is_done:
                self._ended.labels(job.output.stop_reason or "error").inc()
                self._prompt_tokens.inc(len(job.prompt))
                self._cached_tokens.inc(job.output.cached_tokens)
        for loop, parcels in deliveries.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_deliver, parcels)


def _deliver(parcels: Sequence[tuple[Ticket, News]]) -> None:
    for ticket, news in parcels:
        ticket.news.put_nowait(news)
