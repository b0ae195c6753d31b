"""Renders chat templates in a helper process, which is this file run as a script.

Jinja's sandbox keeps a template from running code, but not from looping for ever or filling the memory. Only a process
can be stopped in the middle of that.
"""

import atexit
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

# Each allowance is a fixed part, and a part for each byte of the variables.
SECONDS = 0.7, 5e-6
PAIR_SECONDS = 1e-5  # for each pair of messages, since some real templates search the history at every turn
MOST_SECONDS = 60
USUAL_START_SECONDS = 0.1  # where the helper takes longer to start, it is allowed as much longer
MEMORY = 128 << 20, 100
CHARACTERS = 1 << 20, 20


class RefusalError(Exception):
    """The template has turned the messages down."""


class TemplateError(Exception):
    pass


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Helper:
    """One serves all models. It starts on first use, and again after it was stopped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None
        atexit.register(self._stop)

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process and _helpers.get(os.getpid()) is self:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def ask(self, request: bytes) -> bytes:
        with self._lock:
            answer = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._stop()
                    command, pipe = [sys.executable, "-S", "-P", __file__, *map(str, sys.path)], subprocess.PIPE
                    # In a session of its own, a terminal's Ctrl-C doesn't reach it.
                    self._process = subprocess.Popen(
                        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
                    )
                self._process.stdin.write(request + b"\n")
                self._process.stdin.flush()
                answer = bytes(self._process.stdout.readline())
                if not answer:
                    status = self._process.wait()
                    is_late = sys.platform != "win32" and status == -signal.SIGPROF
                    raise TemplateError(
                        "it ran past its limit of time" if is_late else f"its process ended with {status}"
                    )
            finally:
                if not answer:
                    self._stop()
            return answer


_helpers: dict[int, _Helper] = {}  # by process, because a forked child must not use its parent's


def render(source: str, variables: dict[str, Any]) -> str:
    helper = _helpers.get(os.getpid()) or _helpers.setdefault(os.getpid(), _Helper())
    try:
        answer = helper.ask(f"{json.dumps(source)}\n{json.dumps(variables, default=str)}".encode())
    except OSError as error:
        raise TemplateError(f"the process that renders it failed: {error}") from None
    kind, text = json.loads(answer)
    if kind != "text":
        raise (RefusalError if kind == "refusal" else TemplateError)(text)
    return str(text)


# The rest runs in the helper.


def _refuse(reason: str) -> NoReturn:
    raise RefusalError(reason)


@functools.cache
def _memory_at_start() -> int:
    """A preloaded allocator may have reserved any amount."""
    return int(Path("/proc/self/statm").read_bytes().split()[5]) * os.sysconf("SC_PAGE_SIZE")


def _limit(variable_bytes: int, slowness: float, messages: int = 0) -> int:
    """Sets the limits that the system can enforce, and returns the one on the text."""
    seconds, memory, characters = (fixed + each * variable_bytes for fixed, each in (SECONDS, MEMORY, CHARACTERS))
    seconds = min(seconds + PAIR_SECONDS * messages**2, MOST_SECONDS)
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds * slowness)  # processor time, so a busy machine fails nothing
    if sys.platform == "linux":
        import resource

        memory += _memory_at_start()
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (int(memory if most < 0 else min(memory, most)), most))
    return int(characters)


def _serve() -> None:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
    compiled = functools.lru_cache(8)(environment.from_string)
    slowness = max(time.process_time() / USUAL_START_SECONDS, 1)
    while source_line := sys.stdin.buffer.readline():
        variables_line = sys.stdin.buffer.readline()
        try:
            source, variables = json.loads(source_line), json.loads(variables_line)
            most_characters = _limit(len(variables_line), slowness, len(variables.get("messages", ())))
            # These tags only mark the assistant's text for training.
            text = compiled(re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source)).render(variables)
            answer = ("text", text) if len(text) <= most_characters else ("failure", "its text passes the limit")
        except RefusalError as error:
            answer = "refusal", f"{error!s:.500}"
        except MemoryError:
            answer = "failure", "it ran past its limit of memory"
        except Exception as error:  # a template can fail in any way that Python can
            answer = "failure", f"{type(error).__name__}: {error!s:.500}"
        _limit(1 << 32, slowness)  # the next request may be larger
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _serve()
