"""Continuous batching: jobs join and leave between the engine's turns."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from .. import _engine
from ..arrays import Ids, common_prefix
from ..errors import Error
from ..runtime import MAX_KEPT_ROWS, Runtime
from .caches import PAGE_TOKENS, Caches
from .job import Job

TURN_SECONDS = 0.25  # for which one caller keeps the engine while others wait


class Batch:
    """One thread uses it. Jobs run in the order in which they came, as far as memory allows."""

    def __init__(self, runtime: Runtime, caches: Caches, end_tokens: Ids) -> None:
        self._runtime, self._caches, self._end_tokens = runtime, caches, end_tokens
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, _engine.Sequence] = {}

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def remove(self, job: Job) -> None:
        """Also for one that is not done, or not here."""
        if sequence := self.running.pop(job, None):
            with self._runtime.lock:
                if job.output.stop_reason and job.settings.cache_prompt and not self._runtime.is_watched:
                    self._caches.keep(sequence)
                else:
                    self._runtime.release(sequence)
        elif job in self.waiting:
            self.waiting.remove(job)

    def _will_be_cached(self, prompt: Ids) -> bool:
        """Whether a running job is yet to feed a page that this prompt could share."""
        if not self._caches.can_share or len(prompt) <= PAGE_TOKENS:
            return False
        return any(
            common_prefix(job.prompt, prompt[:-1]) // PAGE_TOKENS > sequence.cached // PAGE_TOKENS
            for job, sequence in self.running.items()
            if not len(job.output.tokens)
        )

    def _admit(self) -> dict[Job, _engine.Sequence]:
        """The jobs of this turn. The first always runs. If the caches outgrow their budget, the last jobs give theirs
        up, and are fed again when there is room."""
        caches, needed = self._caches, 0.0
        chosen: dict[Job, _engine.Sequence] = {}
        for job, sequence in self.running.items():
            needed += caches.bytes_for(sequence.length)
            if not chosen or needed <= caches.budget:
                chosen[job] = sequence
            else:
                sequence.drop_cache()
        while self.waiting and len(self.running) < MAX_KEPT_ROWS:
            job = self.waiting[0]
            more = caches.bytes_for(len(job.prompt))
            if self.running and (needed + more > caches.budget or self._will_be_cached(job.prompt)):
                break
            sequence = caches.open(job.prompt, self.running.values(), job.settings.cache_prompt)
            chosen[job] = self.running[self.waiting.popleft()] = sequence
            job.start(sequence)
            needed += more
        caches.make_room(needed)
        return chosen

    def turn(self, seconds: float) -> list[tuple[Job, str]]:
        """Runs for about that long. Gives each job that ran with its new text; one that failed has its `error`."""
        with self._runtime.lock:
            jobs, news = self._admit(), []
            for job, sequence in jobs.items():
                job.prepare(sequence, is_alone=len(jobs) == 1)
            # A waiting job joins at the first step that has room, so that no batch depends on the clock.
            stepwise = len(self) > len(jobs) or any(job.is_stepwise for job in jobs)
            self._runtime.generate(list(jobs.values()), self._end_tokens, 0 if stepwise else seconds)
            for job, sequence in jobs.items():
                try:
                    news.append((job, job.collect(sequence)))
                except Error as error:
                    job.error = error
                    news.append((job, ""))
                if job.is_done:
                    self.remove(job)
            return news

    def run(self, jobs: Sequence[Job], seconds: float, report: Callable[[float], None] | None = None) -> Iterator[str]:
        """Runs the jobs to their ends, and yields each turn's text, which may be empty. The first error ends them."""
        self.waiting.extend(jobs)
        try:
            while self:
                for job, text in self.turn(seconds):
                    if job.error:
                        raise job.error
                    yield text
                if report:
                    report(1 - len(self) / len(jobs))
        finally:  # which a garbage collector may run at any time, so it leaves the engine alone
            for sequence in self.running.values():
                self._runtime.forget(sequence.id)
            self.running.clear()
