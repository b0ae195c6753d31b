"""Assertions for pytest. `pytest --pyargs pyinfer.testing --pyinfer-device vulkan` runs the conformance suite."""

from typing import Any

from ..debug.comparing import compare
from ..debug.report import Report
from ..model import Model, Prompt


def assert_matches(model: Model, other: Any, tokens: Prompt | None = None, *, batch: int | None = None) -> Report:
    """Like `pyinfer.compare`, and fails with the report unless it is ok."""
    __tracebackhide__ = True
    report = compare(model, other, tokens, batch=batch)
    if not report.ok:
        raise AssertionError(str(report))
    return report
