"""The pytest plugin. It imports no torch until a test uses its marker or its fixture."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

import pytest

from samebits import testing

_UPDATE = "--samebits-update"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("samebits").addoption(_UPDATE, action="store_true", help="Store this platform's golden digests.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "reproducible(seed=0, runs=2, across=None, **mode): run the test `runs` times under the mode, and compare ops",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    marker = item.get_closest_marker("reproducible")
    if marker is None or not isinstance(item, pytest.Function):
        return (yield)
    test = item.obj
    item.obj = _repeated(test, *marker.args, **marker.kwargs)
    try:
        return (yield)
    finally:
        item.obj = test


def _repeated(test: Callable[..., object], seed: int = 0, *, runs: int = 2, **mode: Any) -> Callable[..., None]:
    from samebits.mode.scope import reproducible
    from samebits.mode.settings import checked_integer
    from samebits.testing.assertions import compare_calls

    runs = checked_integer("runs", runs, 1, 1000)
    if inspect.iscoroutinefunction(test):
        pytest.fail("The reproducible marker can't repeat an async test. Use samebits.reproducible() in it.", False)

    @functools.wraps(test)
    def repeated(*args: Any, **kwargs: Any) -> None:
        def once() -> None:
            with reproducible(seed, **mode):
                test(*args, **kwargs)

        if runs == 1:
            once()
        elif (result := compare_calls([once] * runs)).verdict != "identical":
            pytest.fail(str(result), pytrace=False)

    return repeated


class Fixture:
    """The assertions of `samebits.testing`, and golden digests."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._request = request
        self.assert_reproducible = testing.assert_reproducible
        self.assert_resumable = testing.assert_resumable
        self.assert_batch_invariant = testing.assert_batch_invariant
        self._updated: dict[str, str] = {}

    def assert_golden(self, value: object, name: str = "value") -> None:
        """Fail unless the value has the digest stored for this test and platform. Skip if none is stored."""
        __tracebackhide__ = True
        from samebits.formats import golden
        from samebits.testing.assertions import platform_key
        from samebits.tools.record import state
        from samebits.tools.record.digesting import digest

        found, node = digest(value), self._request.node
        path = golden.file_for(node.path, node.nodeid.partition("::")[2].replace("::", "."))
        with state.unwatched():
            if self._request.config.getoption(_UPDATE):
                if self._updated.setdefault(name, found) != found:
                    raise AssertionError(f"{name!r} has two digests in one test. Give each value its own name.")
                golden.store(path, platform_key(), name, found)
            stored = golden.read(path).get(platform_key(), {}).get(name)
        if stored is None:
            pytest.skip(f"no golden digest of {name!r} for {platform_key()}; store one with {_UPDATE}")
        if stored != found:
            raise AssertionError(f"{name!r} has the digest {found}, and {path} has {stored}. If intended: {_UPDATE}")


@pytest.fixture
def same_bits(request: pytest.FixtureRequest) -> Fixture:
    """samebits' assertions: assert_reproducible, assert_resumable, assert_batch_invariant and assert_golden."""
    return Fixture(request)
