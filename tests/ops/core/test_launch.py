"""From a `Kernel` to the driver. On the CPU the driver is a recorder, and on a GPU the real one."""

import ctypes
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import samebits
from samebits.ops._core import deferral
from samebits.runtime import dispatch, driver
from tests.harness import assert_same_bits, counting


def fake_driver(monkeypatch, statuses):
    seen = []

    def launch(config, function, places, _):
        arguments = [ctypes.c_int64.from_address(place).value for place in places[:5]]
        seen.append((*struct.unpack_from("7I4xQ", config), *arguments))
        return statuses.pop(0)

    names = (
        "DeviceGet CtxGetDevice DevicePrimaryCtxRetain CtxSetCurrent CtxGetCurrent ModuleLoadData ModuleGetFunction"
        " GetErrorString"
    )
    library = SimpleNamespace(**{f"cu{name}": lambda *_: 0 for name in names.split()}, cuLaunchKernelEx=launch)
    monkeypatch.setattr(driver, "library", lambda: library)
    return driver.load(driver.Binary("kernel", 128, 64, b""), 0, 3).launch, seen


def test_the_driver_gets_the_grid_the_stream_and_the_arguments(monkeypatch):
    launch, seen = fake_driver(monkeypatch, [0])
    launch(7, 2**40, [2**47, -1, 5])
    launch(0, 0, [1, 2, 3])
    assert seen == [(7, 1, 1, 128, 1, 1, 64, 2**40, 2**47, -1, 5, 0, 0)]


def test_a_missing_context_is_mended_and_any_other_failure_raised(monkeypatch):
    launch, seen = fake_driver(monkeypatch, [201, 0, 700])
    launch(1, 0, [1, 2, 3])
    assert len(seen) == 2
    with pytest.raises(RuntimeError, match="CUDA error 700 while samebits was launching kernel"):
        launch(1, 0, [1, 2, 3])


def test_launches_that_were_put_off_compile_together_and_keep_their_order():
    order, together = [], threading.Barrier(2, timeout=30)

    def launch(name, variant):
        compile = variant and (lambda: order.append(together.wait() >= 0))
        deferral.thread.queue.append(deferral.Deferred(variant, compile, lambda: order.append(name)))

    @deferral.side_by_side
    def op():
        launch("a", 1), launch("b", None), deferral.side_by_side(launch)("c", 2), launch("d", 1)
        assert not order

    op()
    assert order == [True, True, "a", "b", "c", "d"] and deferral.thread.queue is None


def test_launches_that_were_put_off_are_made_where_no_thread_can_start(monkeypatch):
    made = []
    monkeypatch.setattr(deferral, "_thread", mock.Mock(**{"start_new_thread.side_effect": RuntimeError}))
    launches = [deferral.Deferred(variant, list, partial(made.append, variant)) for variant in "ab"]
    deferral.side_by_side(lambda: deferral.thread.queue.extend(launches))()
    assert made == ["a", "b"]


def test_no_launch_is_put_off_while_a_dispatch_mode_watches():
    defers = deferral.side_by_side(lambda: deferral.thread.queue is not None)
    with dispatch.DispatchMode():
        assert not defers()
    assert defers()


def test_a_damaged_binary_on_disk_is_compiled_again(monkeypatch, tmp_path):
    compiling = pytest.importorskip("samebits.ops._core.kernels.compiling")
    found = SimpleNamespace(name="kernel", num_warps=4, shared=64, global_scratch_size=0, profile_scratch_size=0)
    found.tensordesc_meta = [{"elem_type": 10, "swizzle": 3, "elem_size": 2, "block_size": [16, 8]}]
    compile = mock.Mock(return_value=SimpleNamespace(metadata=found, kernel=b"\x7fELF\ncode"))
    monkeypatch.setattr(compiling.triton, "compile", compile)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    signature = {"out": "*bf16", "bias": "constexpr", "a": "tensordesc<bf16[16, 8]>"}
    load = partial(compiling.binary_of, SimpleNamespace(hash=lambda: "source", signature=signature), 4, 0)

    expected = load()
    (path,) = tmp_path.glob("*/samebits.bin")
    whole = path.read_bytes()
    for content in (whole[:-1], b"", bytes(len(whole)), whole.replace(b"64", b"32")):
        compile.reset_mock()
        path.write_bytes(content)
        assert load() == load() == expected == ("kernel", 128, 64, b"\x7fELF\ncode", ((1, 9, 3, 2, 16, 8),))
        assert compile.call_count == 1


@pytest.mark.gpu
def test_a_thread_that_never_called_cuda_launches_on_its_own_stream():
    out, src = torch.zeros(50, 32, device="cuda"), torch.randn(200, 32, device="cuda")
    index, stream = torch.randint(50, (200,), device="cuda"), torch.cuda.Stream()

    def on_stream():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            return out.index_add(0, index, src + 0)

    with samebits.reproducible(), counting() as ran:
        expected = out.index_add(0, index, src)
        torch.cuda.synchronize()
        with ThreadPoolExecutor(1) as pool:
            late = pool.submit(on_stream).result()
        stream.synchronize()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(out.index_add_, 0, index, src).result()
    assert ran["index_add/small"] == 3
    assert_same_bits(late, expected)
    assert_same_bits(out, expected)


COLD = """
import torch, samebits
from samebits.runtime import usage
samebits.set_seed(0)
for terms, size, width in ((30_000, 5000, 64), (9000, 200_000, 32), (30_000, 500, 1)):
    out, index, src = torch.randn(size, width), torch.randint(size, (terms,)), torch.randn(terms, width)
    found = out.cuda().index_add_(0, index.cuda(), src.cuda())
    assert torch.equal(found.cpu(), samebits.ops.index_add(out, 0, index, src))
print(usage.ran()["index_add/segment"], usage.ran()["index_add/fixed_point"])
"""


@pytest.mark.gpu
def test_a_cold_cache_and_a_warm_one_give_the_references_bits_with_no_c_compiler(tmp_path):
    environ = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "CC": "no-such-compiler"}
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", COLD], env=environ, capture_output=True, text=True)
        assert (done.stdout, done.stderr) == ("4 2\n", "")
        assert list(tmp_path.glob("*/samebits.bin"))
