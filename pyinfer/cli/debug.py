"""`pyinfer compare`, `replay`, `conformance`, `doctor` and `perplexity`. A verdict against gives exit status 1."""

import argparse
import dataclasses
import fnmatch
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .. import hardware
from ..debug import comparing
from ..debug import doctor as doctoring
from ..debug.perplexity import perplexity as measure_perplexity
from ..debug.replay import Replay
from ..debug.report import Report
from ..debug.saved import is_saved
from ..display import printable
from ..errors import InputError, UnknownNameError
from ..files import atomically
from ..model import load
from ..progress import progress
from .shared import (
    MODEL_HELP,
    add_command,
    add_device_option,
    add_json_option,
    add_load_options,
    load_model,
    print_json,
    read_text,
    show,
)


def add_commands(commands: Any) -> None:
    parsers = {
        run: add_command(commands, run.__name__, run) for run in (compare, replay, conformance, doctor, perplexity)
    }
    for run, parser in parsers.items():
        if run in (replay, conformance):
            add_device_option(parser)
        else:
            parser.add_argument("model", help=MODEL_HELP)
            add_load_options(parser)
        add_json_option(parser)

    parser = parsers[compare]
    parser.add_argument(
        "other", nargs="?", default="reference", help="a device, a model, or a saved trace (default: reference)"
    )
    parser.add_argument("--prompt", help="the text to run (default: two plain sentences, or a trace's own tokens)")
    parser.add_argument("--batch", type=int, help="tokens in a step (default: the prompt at once, then one more token)")
    parser.add_argument("--all", action="store_true", help="list every node")
    parser.add_argument(
        "--replay", type=Path, metavar="FILE", help="write the first bad kernel there, for a bug report"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="save the model's trace, to compare on another machine"
    )

    parsers[doctor].add_argument("--speed", action="store_true", help="also time prefill and decode")
    parsers[replay].add_argument("file", type=Path, help="written by `pyinfer compare --replay`")

    parser = parsers[conformance]
    parser.add_argument("model", nargs="?", help="check this model's own kernels in place of the general cases")
    parser.add_argument("--only", default="*", metavar="GLOB", help='the cases to run, such as "linear-Q4_K*"')
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write the results there as JUnit XML")

    parser = parsers[perplexity]
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: standard input)")
    parser.add_argument("--chunk", type=int, default=512, help="tokens that are scored together (default: 512)")
    parser.add_argument("--baseline", metavar="MODEL", help="also give the KL divergence from this model")


def _show_report(report: Report, as_json: bool, everything: bool = False) -> int:
    if as_json:
        print_json(report.as_json())
    else:
        show(report.nodes.table(report.summary()) if everything else report.table())
    return int(not report.ok)


def compare(options: argparse.Namespace) -> int:
    """Find the op in which a model differs from another device, file or trace."""
    with load_model(options.model, options) as model:
        prompt = options.prompt
        if prompt is None and not is_saved(options.other):
            prompt = model.tokenizer.encode(doctoring.TEXT)[: min(64, model.context)]
        report = comparing.compare(model, options.other, prompt, batch=options.batch)
        status = _show_report(report, options.json, options.all)
        if options.trace:
            report.traces[0].save(options.trace)
        if options.replay and not report.ok:
            report.replay().save(options.replay)
    return status


def replay(options: argparse.Namespace) -> int:
    """Run a replay file on a device, against reference."""
    loaded = Replay.load(options.file)
    if not options.json:
        print(printable(f"This failed on {loaded.origin.device}: {loaded.origin.description}"))
    return _show_report(loaded.run(options.device), options.json)


def _write_junit(path: Path, device: str, results: list[dict[str, Any]]) -> None:
    from xml.etree import ElementTree

    failures = sum(not result["ok"] for result in results)
    suite = ElementTree.Element(
        "testsuite", name="pyinfer conformance", tests=str(len(results)), failures=str(failures)
    )
    for result in results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=device, name=result["name"], time=f"{result['seconds']:.3f}"
        )
        if not result["ok"]:
            ElementTree.SubElement(case, "failure", message=result["fault"].splitlines()[0]).text = result["fault"]
    with atomically(path) as partial:
        ElementTree.ElementTree(suite).write(partial, encoding="utf-8", xml_declaration=True)


def conformance(options: argparse.Namespace) -> int:
    """Check every op of a device against reference."""
    from ..testing.conformance import model_cases, op_cases

    device = hardware.candidates(options.device)[0]
    if options.junit and (options.junit.is_dir() or not options.junit.parent.is_dir()):
        raise InputError(f"can't write {options.junit}: it must be a file in a folder that exists")
    cases = model_cases(load(options.model, "reference")._runtime.kernels) if options.model else op_cases()
    chosen = [case for case in cases if fnmatch.fnmatchcase(case.name, options.only)]
    if not chosen:
        raise UnknownNameError(options.only, [case.name for case in cases], "case")
    skipped = {case.name: reason for case in chosen if (reason := case.unoffered_on(device.name))}
    chosen = [case for case in chosen if case.name not in skipped]
    results: list[dict[str, Any]] = []
    with progress("Checking") as report:
        for case in chosen:
            report(len(results) / len(chosen))
            started, fault = time.perf_counter(), case.fault_on(device.name)
            results.append(
                {"name": case.name, "ok": not fault, "fault": fault, "seconds": time.perf_counter() - started}
            )
    failed = [result for result in results if not result["ok"]]
    if options.junit:
        _write_junit(options.junit, device.name, results)
    if options.json:
        print_json(
            {"device": device.name, "driver": device.driver, "ok": not failed, "cases": results, "skipped": skipped}
        )
    else:
        for name, reason in skipped.items():
            print(f"SKIPPED {name}: {reason}")
        for result in failed:
            print(f"FAILED {result['name']}\n{result['fault']}\n")
        print(f"{len(results) - len(failed)} of {len(results)} cases pass on {device.name}, {device.tier()} kernels")
    return int(bool(failed))


def doctor(options: argparse.Namespace) -> int:
    """Check a model's file, weights, tokenizer and template, and the device that runs it."""
    checks = []
    for check in doctoring.Doctor(options.model, lambda: load_model(options.model, options), options.speed).checks():
        checks.append(check)
        if not options.json:
            print(f"{check.state:6}{check.name:15}{printable(check.finding)}", flush=True)
    faults, notes = ([check for check in checks if check.state == state] for state in ("fault", "note"))
    verdict = f"a fault in the {faults[0].name}" if faults else "healthy"
    next_step = next((check.next_step for check in faults + notes), "If replies still look wrong, try --temperature 0.")
    if options.json:
        listed = [dataclasses.asdict(check) for check in checks]
        print_json({"ok": not faults, "verdict": verdict, "next_step": next_step, "checks": listed})
    else:
        print(f"\nVerdict: {verdict}.\nNext step: {printable(next_step)}")
    return int(bool(faults))


def perplexity(options: argparse.Namespace) -> None:
    """Measure how well a model predicts a text."""
    text = read_text(options.text).removesuffix("\n")
    with ExitStack() as stack:
        model, *baseline = (
            stack.enter_context(load_model(name, options)) for name in (options.model, options.baseline) if name
        )
        result = measure_perplexity(model, text, options.chunk, *baseline)
    if options.json:
        print_json(dataclasses.asdict(result))
    else:
        show(result.table())
