"""Python and a plan give NVIDIA's driver the same tensor maps. The driver here only lists what it is given."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_uint32, c_uint64, c_void_p
from types import SimpleNamespace

import pytest
import torch

from samebits.runtime import driver
from samebits.runtime.plans import launcher, recording
from tests.runtime.plans.ops import as_op

WIDE, NARROW = POINTER(c_uint64), POINTER(c_uint32)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would replace the real driver")
@pytest.mark.parametrize(("version", "mended"), [(13000, True), (13020, False)])
def test_a_matrix_reaches_the_kernel_as_its_map(version, mended, plans, monkeypatch):
    seen = []

    @CFUNCTYPE(c_int, c_void_p, c_int, c_int, c_void_p, WIDE, WIDE, NARROW, NARROW, *[c_int] * 4)
    def encode(place, kind, rank, address, sizes, lines, box, steps, *options):
        seen.append([place % 64, kind, rank, address, sizes[:2], lines[0], box[:2], steps[:2], *options])
        (c_uint64 * 2).from_address(place)[:] = 77, 1 << 21
        return 0

    def note(places):
        seen.append([*(c_int64 * 2).from_address(places[1]), *(c_int64.from_address(x).value for x in places[2:7])])
        return 0

    def get_version(found):
        ctypes.cast(found, POINTER(c_int))[0] = version

    names = "DeviceGet CtxGetDevice DevicePrimaryCtxRetain CtxSetCurrent CtxGetCurrent ModuleLoadData ModuleGetFunction"
    library = SimpleNamespace(**{f"cu{name}": lambda *_: 0 for name in names.split()})
    library.cuTensorMapEncodeTiled, library.cuDriverGetVersion = encode, get_version
    library.cuLaunchKernelEx = lambda config, function, places, _: note(places)
    monkeypatch.setattr(driver, "library", lambda: library)
    start = CFUNCTYPE(c_int, *[c_int64] * 9, POINTER(c_void_p), c_void_p)(lambda *args: note(args[9]))
    no_stream = CFUNCTYPE(c_int)(lambda: 0)
    launcher._library.c.use_driver(start, None, no_stream, encode)
    loaded = driver.load(driver.Binary("kernel", 128, 0, b"", (driver.TensorMap(1, 9, 3, 2, 16, 64),)), 0, 7)

    def function(x):
        out, sizes = x.new_empty(1), (*x.shape, *x.stride(), -5)
        if type(x) is torch.Tensor:
            recording.note_launch(loaded.handles, 1, sizes[-1:])
            loaded.launch(1, 0, [out.data_ptr(), x.data_ptr(), *sizes])
        else:
            recording.current().launch(loaded.handles, 1, [out, x, *sizes[:-1]], sizes[-1:])
        return out

    op, real = as_op(function)
    for rows in (3, 3, 3, 5, 1000):
        op(x := torch.empty(rows, 72, dtype=torch.bfloat16)[:, :70])
        assert seen[-2] == [0, 9, 2, x.data_ptr(), [70, rows], 144, [64, 16], [1, 1], 0, 3, 2, 0]
        assert seen[-1] == [77, 0 if mended and rows < 1000 else 1 << 21, rows, 70, 72, 1, -5]
    assert len(real) == 2
