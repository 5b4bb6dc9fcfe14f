"""Across hardware a GPU draws from the CPU's stream. A stand-in for its generator lets a CPU test that."""

import io
import random
import struct

import pytest
import torch

import samebits
from samebits.errors import UnsupportedError
from samebits.mode.data import drawing_from
from samebits.mode.rng import one_stream
from samebits.ops._core.native import native
from samebits.ops.random import keys
from samebits.runtime import generators

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class StandIn:
    """What we and `torch.cuda` use of a CUDA generator."""

    device = GPU

    def __init__(self, seed=0):
        self._cdata = id(self)
        self.manual_seed(seed)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset

    def get_state(self):
        return torch.tensor([*struct.pack("<Qq", self.seed, self.offset)], dtype=torch.uint8)

    def set_state(self, state):
        self.seed, self.offset = struct.unpack("<Qq", bytes(state.tolist()))

    def __setstate__(self, state):
        self.set_state(state[2])


def plug_in(patch):
    patch.setattr(torch.cuda, "default_generators", (StandIn(torch.initial_seed()),))
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "init", lambda: None)
    patch.setattr(torch.cuda.random, "_lazy_init", lambda: None)
    patch.setattr(torch.cuda.random, "_lazy_call", lambda call, **_: call())
    patch.setattr(generators, "capturing", lambda: False)
    for module in (torch.cuda, torch.cuda.random):
        patch.setattr(module, "device_count", lambda: 1)
        patch.setattr(module, "current_device", lambda: 0)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    warn_only = "warn_only" in request.node.name
    with samebits.reproducible(across="hardware", warn_only=warn_only), pytest.MonkeyPatch.context() as patch:
        keys.follower.__init__()
        if request.param == "stand-in":
            plug_in(patch)
        yield request.param
    keys.follower.__init__()


def draw(device=GPU, generator=None):
    return keys.draw_key(device, generator)


def fork(device):
    return torch.random.fork_rng([0] if device is GPU else [], device_type="cuda")


def seeding_again(device):
    for seed in (3, 3, 2**63 + 3):
        torch.manual_seed(seed)
        yield draw(CPU)
        yield from (draw(device), draw(CPU), draw(device))


def seeding_the_gpu_late(device):
    torch.manual_seed(7)
    yield draw(CPU)
    if device is GPU:
        torch.cuda.manual_seed_all(7)
    yield draw(device)


def forking(device):
    for seed in (None, 5, None, 5):
        yield draw(CPU)
        with fork(device):
            if seed:
                torch.manual_seed(seed)
            yield from (draw(device), draw(CPU), draw(device))
        yield from (draw(CPU), draw(device))


def forking_the_cpu_around_its_own_draws(device):
    for _ in range(3):
        with fork(CPU):
            yield draw(CPU)
        yield from (draw(CPU), draw(device))


def restoring_the_devices_generator(device):
    module = torch.cuda if device is GPU else torch
    yield draw(CPU)
    state = module.get_rng_state()
    for _ in range(3):
        yield from (draw(device), draw(device))
        module.set_rng_state(state)


def recomputing(device):
    def states():
        return torch.get_rng_state(), device is GPU and torch.cuda.get_rng_state()

    for _ in range(2):
        saved = []
        for _ in range(3):
            saved.append(states())
            yield from (draw(CPU), draw(device))
        for on_cpu, on_gpu in reversed(saved):
            with fork(device):
                torch.set_rng_state(on_cpu)
                if device is GPU:
                    torch.cuda.set_rng_state(on_gpu)
                yield from (draw(CPU), draw(device))


def resuming_from_the_cpus_state(device):
    other = torch.Generator().manual_seed(99)
    draw(CPU, other)
    torch.manual_seed(1)
    torch.set_rng_state(other.get_state())
    yield from (draw(device), draw(device))


def reading_seeded_samples(device):
    for index in (1, 2, 1):
        with drawing_from(index):
            yield from (draw(CPU), draw(device))
        yield draw(device)


@pytest.mark.parametrize(
    "program",
    [
        *(seeding_again, seeding_the_gpu_late, forking, forking_the_cpu_around_its_own_draws, recomputing),
        *(restoring_the_devices_generator, resuming_from_the_cpus_state, reading_seeded_samples),
    ],
)
def test_a_program_gets_the_keys_of_its_cpu_run(gpu, program):
    on_gpu = [*program(GPU)]
    torch.manual_seed(0)
    assert on_gpu == [*program(CPU)] and len(set(on_gpu)) > 1


def seeding_each_ranks_gpu():
    torch.cuda.manual_seed(1)


def seeding_the_gpu_again():
    draw()
    torch.cuda.manual_seed(0)


def seeding_the_cpu_alone():
    draw()
    torch.default_generator.manual_seed(4)


def forking_the_cpu_around_a_gpus_draw():
    with fork(CPU):
        draw()


def restoring_the_gpu_past_a_cpus_draw():
    state = torch.cuda.get_rng_state()
    draw(), draw(CPU)
    torch.cuda.set_rng_state(state)


APART = [seeding_each_ranks_gpu, seeding_the_gpu_again, seeding_the_cpu_alone]
APART += [forking_the_cpu_around_a_gpus_draw, restoring_the_gpu_past_a_cpus_draw]


@pytest.mark.parametrize("program", APART)
def test_a_draw_whose_meaning_would_change_raises_until_both_are_seeded(gpu, program):
    draw(CPU)
    program()
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=r"apart.*one stream.*torch\.Generator"):
            draw()
        torch.cuda.get_rng_state()
    torch.manual_seed(8)
    assert draw() == (8, 0)


def test_under_warn_only_the_gpu_keeps_a_stream_of_its_own(gpu):
    def after(seed):
        torch.cuda.manual_seed(seed)
        return [draw(), draw()]

    with pytest.warns(samebits.SamebitsWarning, match="apart"):
        first = after(1)
    assert first == after(1) and len({*first, *after(2), draw(CPU)}) == 5
    state, following = samebits.rng_state(), draw()
    torch.manual_seed(0)
    samebits.set_rng_state(state)
    assert draw() == following


def test_a_gpu_generator_draws_what_a_cpu_one_does_and_takes_its_state(gpu):
    on_gpu = StandIn(2**63 + 5) if gpu == "stand-in" else torch.Generator(GPU).manual_seed(2**63 + 5)
    on_cpu, before = torch.Generator().manual_seed(2**63 + 5), torch.get_rng_state()
    assert [draw(GPU, on_gpu) for _ in range(3)] == [draw(CPU, on_cpu) for _ in range(3)]
    moved, cloned = torch.Generator().set_state(on_gpu.get_state()), on_cpu.clone_state()
    assert draw(CPU, moved) == draw(CPU, cloned) == draw(CPU, on_cpu)
    one_stream._set_state(type(on_gpu).set_state, on_gpu, on_cpu.get_state())
    assert draw(GPU, on_gpu) == draw(CPU, on_cpu)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_draw_in_a_cuda_graph_is_refused(gpu):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UnsupportedError, match="CUDA graph"):
        patch.setattr(generators, "capturing", lambda: True)
        draw()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a process that has no GPU")
@pytest.mark.parametrize("saved_on", [GPU, CPU], ids=str)
def test_a_state_resumes_on_the_other_device(saved_on):
    found = []
    for device in (saved_on, CPU if saved_on is GPU else GPU):
        with samebits.reproducible(len(found), across="hardware"), pytest.MonkeyPatch.context() as patch:
            if device is GPU:
                plug_in(patch)
            draw(device), draw(CPU), draw(device)
            if found:
                samebits.set_rng_state(found[0][0])
            found.append((through_a_file(samebits.rng_state()), [draw(device), draw(CPU), draw(device)]))
        keys.follower.__init__()
    assert found[0][1] == found[1][1] and found[0][0]["gpus"] == found[1][0]["gpus"] == {}


def test_a_lower_levels_state_opens_with_any_gpus_and_its_place_counts(gpu):
    found = []
    for count in (1, 1, 2):
        stock = torch.Generator().manual_seed(0)
        native(torch.rand, count, generator=stock)
        gpus = {f"cuda:{index}": StandIn(index).get_state() for index in range(3)}
        samebits.set_rng_state(samebits.rng_state() | {"torch": stock.get_state(), "gpus": gpus})
        found.append(draw())
    assert found[0] == found[1] != found[2]


def test_the_trainer_resumes_on_a_gpu_from_a_cpus_file(gpu, monkeypatch):
    trainer = pytest.importorskip("transformers.trainer")
    monkeypatch.setattr("transformers.trainer_pt_utils.logger.error", pytest.fail)
    saved, expected = {"cpu": torch.get_rng_state()}, draw()
    torch.set_rng_state(saved["cpu"])
    trainer.set_rng_state_for_device("CUDA", torch.cuda, saved, False)
    assert draw() == expected


def any_program(device, seed):
    """It seeds, saves and restores both generators together."""
    choose, saved = random.Random(seed), []
    torch.manual_seed(0)
    for _ in range(40):
        step = choose.choice(["cpu", "cpu", "gpu", "gpu", "seed", "save", "restore", "sample"])
        if step in ("cpu", "gpu"):
            yield draw(CPU if step == "cpu" else device)
        elif step == "seed":
            torch.cuda.manual_seed_all(number := choose.randrange(3))
            torch.default_generator.manual_seed(number)
        elif step == "save":
            saved.append((torch.get_rng_state(), torch.cuda.get_rng_state()))
        elif step == "sample":
            with drawing_from(100 + choose.randrange(2)):
                yield draw(device)
        elif saved:
            on_cpu, on_gpu = choose.choice(saved)
            torch.set_rng_state(on_cpu), torch.cuda.set_rng_state(on_gpu)


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.thorough)])
def test_a_program_that_treats_both_generators_alike_is_never_refused(gpu, count):
    for seed in range(count):
        assert [*any_program(GPU, seed)] == [*any_program(CPU, seed)], seed


def test_a_gpus_default_generator_is_known_in_the_object_that_the_dispatcher_makes(gpu):
    default = generators.default_on(GPU)
    torch.manual_seed(3)
    expected = [draw(CPU) for _ in range(3)]
    torch.manual_seed(3)
    first = draw(CPU)
    if gpu == "real":
        torch.rand(1, device=GPU, generator=default)
    else:
        alias = StandIn()
        alias.__dict__ = default.__dict__
        assert draw(GPU, alias) == expected[1]
    assert [first, draw(CPU)] == expected[::2]
