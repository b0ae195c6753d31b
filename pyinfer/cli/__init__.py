"""The `pyinfer` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..display import printable
from ..errors import Error
from . import benchmark, debug, describe, make, serve, talk


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="pyinfer", description="Runs GGUF language models on CPUs, GPUs and NPUs.", suggest_on_error=True
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (talk, serve, describe, debug, make, benchmark):
        module.add_commands(commands)
    if arguments and arguments[0] in commands.choices:  # options may then stand between the model and the prompt
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def _say(label: str, message: object) -> None:
    print(f"pyinfer: {label}: {printable(' '.join(str(message).splitlines()))}", file=sys.stderr)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _say("warning", message)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may have characters that the locale lacks
    status = 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = options.command(options) or 0
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has what it wanted, and Python must not complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError, UnicodeError, MemoryError) as error:
        _say("error", error)
        return 1
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        _say("internal error", f"{error!r}; please report it, with what `python -X dev -m pyinfer` prints")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return status
