"""The conformance suite, as pytest tests."""

import pytest

from .conformance import Case, op_cases


@pytest.mark.parametrize("case", op_cases(), ids=lambda case: case.name)
def test_conformance(pyinfer_device: str, case: Case) -> None:
    if reason := case.unoffered_on(pyinfer_device):
        pytest.skip(reason)
    if fault := case.fault_on(pyinfer_device):
        pytest.fail(fault, pytrace=False)
