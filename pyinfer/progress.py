"""Progress bars, shown only to a person: on a terminal or in a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

QUIET_SECONDS = 1.0  # quicker jobs show nothing


def is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(description: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the share of the job that is done."""
    started = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def report(done: float) -> None:
            if not bars and is_watched() and time.monotonic() - started > QUIET_SECONDS:
                from tqdm.auto import tqdm

                layout = "{desc} {percentage:3.0f}% {bar} {remaining}"
                bars.append(stack.enter_context(tqdm(total=1.0, desc=description, leave=False, bar_format=layout)))
            for bar in bars:
                bar.update(max(0, done - bar.n))

        yield report
