"""A decorated generator or coroutine and its caller each draw what they would alone."""

import asyncio
import contextlib
import inspect

import pytest
import torch

import samebits
from samebits.formats import report
from samebits.runtime import tf32
from tests.mode.test_scope import draw, everything


def alone(seed, count):
    with samebits.reproducible(seed):
        return [draw() for _ in range(count)]


def test_a_generator_and_its_caller(tmp_path):
    @samebits.reproducible(1, precision="tf32", run_dir=tmp_path)
    def numbers():
        sent = yield draw(), samebits.is_enabled(), tf32.settings()
        try:
            yield draw(), sent
        except KeyError:
            with samebits.reproducible(2), samebits.precision("ieee"):
                yield draw()
                yield draw(), tf32.settings()
        return draw()

    with samebits.reproducible(3, deterministic=False):
        outside, ours, mine = (everything()[1:4], tf32.settings()), numbers(), []

        def step(method, *args):
            found = method(*args)
            assert (everything()[1:4], tf32.settings()) == outside and not samebits.is_enabled()
            mine.append(draw())
            return found

        first, enabled, fast = step(next, ours)
        second, sent = step(ours.send, "sent")
        inner, (inner_second, exact) = step(ours.throw, KeyError()), step(next, ours)
        with pytest.raises(StopIteration) as ended:
            next(ours)
        step(ours.close)
    assert [first, second, ended.value.value] == alone(1, 3) and [inner, inner_second] == alone(2, 2)
    assert mine == alone(3, 5) and (enabled, sent) == (True, "sent")
    assert (fast["cuda.matmul"], exact["cuda.matmul"]) == ("tf32", "ieee") and report.read(tmp_path)["seed"] == 1


def test_generators_interleave_and_clean_up_in_the_mode():
    cleaned = []

    @samebits.reproducible(1)
    def numbers():
        try:
            while True:
                yield draw()
        finally:
            cleaned.append(samebits.is_enabled())

    before, pair = everything(), [numbers(), numbers()]
    assert [next(each) for _ in range(2) for each in pair] == [value for value in alone(1, 2) for _ in pair]
    del pair
    assert cleaned == [True, True] and everything() == before and inspect.isgeneratorfunction(numbers)


def test_coroutines_with_their_tasks_and_threads():
    async def later():
        await asyncio.sleep(0)
        return draw(), samebits.is_enabled()

    def job(seed):
        @samebits.reproducible(seed)
        async def run():
            return [await later(), *await asyncio.gather(later(), later())]

        return run()

    @samebits.reproducible(4)
    async def threaded():
        return [await asyncio.to_thread(lambda: (draw(), samebits.is_enabled())), await later()]

    async def bystander():
        return [await later() for _ in range(6)]

    async def main():
        return *await asyncio.gather(job(1), job(2), bystander()), await threaded()

    with samebits.reproducible(3, deterministic=False):
        found = asyncio.run(main())
    for seed, each in enumerate(found, 1):
        assert each == [(value, seed != 3) for value in alone(seed, len(each))]


def test_a_cancelled_coroutine_leaves_nothing_behind():
    @samebits.reproducible(1)
    async def forever():
        await asyncio.Event().wait()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(forever(), 0.01)

    before = everything()
    asyncio.run(main())
    assert everything() == before and inspect.iscoroutinefunction(forever)


def test_an_asynchronous_generator():
    cleaned, left_open = [], []

    @samebits.reproducible(1)
    async def numbers():
        try:
            for _ in range(3):
                await asyncio.sleep(0)
                try:
                    assert (yield draw()) in (None, "sent")
                except KeyError:
                    yield "caught"
        finally:
            await asyncio.sleep(0)
            cleaned.append(samebits.is_enabled())

    async def main():
        found = [(value, draw()) async for value in numbers()]
        left_open.append(other := numbers())
        assert [await anext(other), await other.asend("sent")] == [value for value, _ in found[:2]]
        assert await other.athrow(KeyError()) == "caught" and not samebits.is_enabled()
        return found

    with samebits.reproducible(3, deterministic=False):
        assert asyncio.run(main()) == list(zip(alone(1, 3), alone(3, 3), strict=True))
    assert cleaned == [True, True] and inspect.isasyncgenfunction(numbers)


@pytest.mark.gpu
def test_a_generator_and_its_caller_on_a_gpu():
    def noise():
        while True:
            yield torch.rand((), device="cuda").item()

    def first_three(seed):
        with samebits.reproducible(seed):
            return [next(noise()) for _ in range(3)]

    with samebits.reproducible(2):
        found = [
            (theirs, mine)
            for _, theirs, mine in zip(range(3), samebits.reproducible(1)(noise)(), noise(), strict=False)
        ]
    assert found == list(zip(first_three(1), first_three(2), strict=True))


@pytest.fixture
@samebits.reproducible(5)
def seeded():
    yield draw()


def test_a_fixtures_mode_covers_the_test(seeded):
    assert samebits.is_enabled() and [seeded, draw()] == alone(5, 2)


def test_a_context_managers_mode_covers_its_block():
    @samebits.reproducible(1)
    def numbers():
        yield draw()

    @contextlib.contextmanager
    @torch.no_grad()
    @samebits.reproducible(5)
    def block():
        # A generator that it merely reads still takes turns.
        yield draw(), next(kept := numbers()), kept

    @contextlib.asynccontextmanager
    @samebits.reproducible(5)
    async def later():
        yield draw()

    async def main():
        async with later() as first:
            await asyncio.sleep(0)
            return first, draw(), samebits.is_enabled()

    before = everything()
    with pytest.raises(KeyError), block() as (first, other, _):
        assert samebits.is_enabled() and [first, draw(), other] == alone(5, 2) + alone(1, 1)
        raise KeyError
    assert asyncio.run(main()) == (*alone(5, 2), True) and everything() == before
