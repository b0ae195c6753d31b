"""The pytest plugin, which pytest finds in any environment that has pyinfer installed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from .. import hardware
from ..errors import DeviceError
from ..model import Model, load


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pyinfer").addoption(
        "--pyinfer-device",
        action="append",
        metavar="DEVICE",
        help="the device for tests that use the pyinfer_device fixture; may be repeated (default: auto)",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "pyinfer_device" in metafunc.fixturenames and (devices := metafunc.config.getoption("pyinfer_device")):
        metafunc.parametrize("pyinfer_device", devices, indirect=True, scope="session")


@pytest.fixture(scope="session")
def pyinfer_device(request: pytest.FixtureRequest) -> str:
    """The name of each device that --pyinfer-device asks for. One that is missing fails the test."""
    name = getattr(request, "param", "auto")
    try:
        found = hardware.candidates(name)[0]
    except DeviceError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return found.name if name == "auto" else name


@pytest.fixture(scope="session")
def pyinfer_load(pyinfer_device: str) -> Iterator[Callable[..., Model]]:
    """`pyinfer.load` on that device. Each model is loaded once, and closed when the tests end."""
    loaded: dict[str, Model] = {}
    with ExitStack() as stack:

        def load_once(source: Any, **options: Any) -> Model:
            if (key := repr((source, options))) not in loaded:
                loaded[key] = stack.enter_context(load(source, pyinfer_device, **options))
            return loaded[key]

        yield load_once
