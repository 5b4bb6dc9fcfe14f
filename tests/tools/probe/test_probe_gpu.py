import threading

import pytest
import torch

import samebits
from samebits import probe
from samebits.runtime.profiling import kernels_of
from samebits.tools.probe.busy import busy_streams
from samebits.values.bits import fingerprint
from samebits.values.copies import Copy
from tests.harness import same_bytes

pytestmark = pytest.mark.gpu


def test_atomics_vary_and_the_mode_cures_them():
    index, source = torch.randint(16, (100_000,), device="cuda"), torch.randn(100_000, 32, device="cuda")
    call = (torch.Tensor.index_add_, source.new_zeros(16, 32), 0, index, source)
    plain = probe(*call, runs=10)
    assert plain.distinct > 1
    assert plain.max_ulps >= 1
    assert any("index" in name.lower() for name in plain.kernels), plain.kernels
    assert (plain.cpu.distinct, plain.planted_noise_seen, plain.warnings) == (1, True, ())
    with samebits.reproducible():
        ours = probe(*call, runs=10, busy=True, cpu_control=False)
    assert (ours.distinct, ours.cpu) == (1, None), str(ours)
    assert ours.kernels != plain.kernels


def test_gpu_generators_start_each_run_alike():
    generator, x = torch.Generator("cuda").manual_seed(1), torch.ones(1000, device="cuda", requires_grad=True)
    before = torch.cuda.get_rng_state(), generator.get_state()

    def draw(x, generator):
        return x * torch.rand_like(x) * torch.rand(1000, device=x.device, generator=generator)

    result = probe(draw, x, generator, runs=3, backward=True)
    assert (result.distinct, result.cpu.distinct) == (1, 1), str(result)
    assert same_bytes((torch.cuda.get_rng_state(), generator.get_state()), before)


def test_no_cpu_control_when_the_call_goes_back_to_the_gpu():
    assert probe(lambda x: x.cuda() + 1, torch.ones(2, device="cuda"), runs=2).cpu is None


def test_copies_and_fingerprints_agree_across_devices():
    x = torch.randn(33, 7, device="cuda")
    values = (x.t(), x[:, :1].expand(33, 5), x.to_sparse_csr(), x.to_sparse())
    on_cpu = Copy(values, to_cpu=True).value
    assert all(value.is_cpu for value in on_cpu)
    assert on_cpu[1].stride() == (7, 0)
    assert same_bytes(on_cpu, values)
    assert same_bytes(Copy(values).value, values)
    assert fingerprint(x) == fingerprint(x.cpu()) != fingerprint(-x)


def test_busy_streams_launch_kernels_and_stop():
    def enter_and_leave():
        with busy_streams():
            pass

    assert any("cos" in kernel.name for kernel in kernels_of(enter_and_leave, gpu=True))
    assert not any(thread.name.startswith("samebits-busy") for thread in threading.enumerate())
