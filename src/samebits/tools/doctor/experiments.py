"""Short experiments on this machine's math. Each returns a summary, its numbers, and what is wrong, if anything."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samebits.errors import SamebitsError
from samebits.mode.precision.scope import precision
from samebits.mode.scope import reproducible
from samebits.runtime import usage
from samebits.runtime.flags import Flags
from samebits.tools.doctor import golden, trainings
from samebits.tools.probe.probing import probe
from samebits.tools.record.digesting import digest
from samebits.values.bits import equal_bytes

_RUNS = 10
_THREADS = (1, 2, 4)


class Outcome(NamedTuple):
    summary: str
    values: dict[str, Any]
    fault: str | None = None


def _normal(device: torch.device, *shape: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _three_ways(what: str, measure: Callable[[], Tensor]) -> Outcome:
    errors = {"as_set": float(measure())}
    for choice in ("ieee", "tf32"):
        with precision(choice):
            errors[choice] = float(measure())
    as_set, ieee, tf32 = (f"{error:.1e}" if error else "0" for error in errors.values())
    return Outcome(f"{what} {as_set} as set; {ieee} in full precision; {tf32} with TF32 allowed", errors)


def identity_product(device: torch.device) -> Outcome:
    x = _normal(device, 512, 512)
    return _three_ways("off by", lambda: (x @ torch.eye(512, dtype=x.dtype, device=device) - x).abs().max())


def single_product(device: torch.device) -> Outcome:
    one, other = torch.tensor([[[1.0]], [[1.0001]]], dtype=torch.float32, device=device)
    return _three_ways("off by", lambda: (one @ other - other).abs().max())


def transposed_product(device: torch.device) -> Outcome:
    a, b = _normal(device, 2000, 7), _normal(device, 2000, 130)
    return _three_ways("apart by", lambda: (a.T @ b - (b.T @ a).T).abs().max())


def convolution(device: torch.device) -> Outcome:
    x, weight = _normal(device, 8, 64, 32, 32), _normal(device, 64, 64, 3, 3)
    exact = torch.conv2d(x.double(), weight.double(), padding=1)
    return _three_ways("error", lambda: (torch.conv2d(x, weight, padding=1) - exact).norm() / exact.norm())


def summation_order(device: torch.device) -> Outcome:
    x = _normal(device, 200_003)
    sums = {float(x.roll(shift * 1001).sum()) for shift in range(_RUNS)}
    spread = max(sums) - min(sums)
    return Outcome(
        f"{len(sums)} sums of the same numbers in {_RUNS} orders, {spread:.1e} apart", {"distinct": len(sums)}
    )


def _with_and_without(op: str, call: Callable[..., Tensor], *args: Tensor) -> Outcome:
    def distinct() -> int:
        found = probe(call, *args, runs=_RUNS, cpu_control=False)
        if found.raised:
            raise SamebitsError(found.raised)
        return found.distinct

    with reproducible(deterministic=False):
        # The caller may have set PyTorch's flag by hand. Leaving the block puts it back.
        Flags.current()._replace(deterministic=False).apply()
        plain = distinct()
    before = usage.ran()[op]
    with reproducible():
        ours = distinct()
    values = {"without_mode": plain, "with_mode": ours, "our_kernel_ran": usage.ran()[op] > before}
    summary = f"distinct outputs in {_RUNS} runs: {plain} without the mode, {ours} with it"
    return Outcome(summary, values, None if ours == 1 else "varies under the mode")


def index_add(device: torch.device) -> Outcome:
    terms = _normal(device, 100_000, 16)
    index = torch.arange(len(terms), device=device) % 61
    return _with_and_without("index_add", lambda x, at: x.new_zeros(61, 16).index_add(0, at, x), terms, index)


def sparse_mv(device: torch.device) -> Outcome:
    dense = _normal(device, 16, 100_000)
    return _with_and_without("sparse_mm", torch.mv, dense.relu().to_sparse_csr(), _normal(device, 100_000))


def thread_count(_: torch.device) -> Outcome:
    x, results = _normal(torch.device("cpu"), 200_003), []
    for threads in _THREADS:
        with reproducible(deterministic=False, threads=threads):
            results.append(torch.stack([x[start:].sum() for start in range(8)]))
    same = all(equal_bytes(result, results[0]) for result in results)
    summary = f"CPU sums {'are the same' if same else 'differ'} on 1, 2 and 4 threads"
    return Outcome(summary + ("" if same else "; fix the count to repeat a run elsewhere"), {"sensitive": not same})


def golden_digests(device: torch.device) -> Outcome:
    wrong = [name for name, call in golden.calls(device).items() if digest(call()) != golden.DIGESTS[name]]
    total = len(golden.DIGESTS)
    fault = f"gives other bits than on every other machine, in {', '.join(wrong)}" if wrong else None
    return Outcome(f"{total - len(wrong)} of {total} match", {"mismatches": wrong}, fault)


def whole_trainings(_: torch.device) -> Outcome:
    devices = trainings.devices()
    with ThreadPoolExecutor(len(devices)) as pool:
        found = dict(zip(devices, pool.map(trainings.digests_on, devices.values()), strict=True))
    stored = trainings.DIGESTS
    wrong = {device: [name for name in stored if each[name] != stored[name]] for device, each in found.items()}
    counts = ", ".join(f"{len(stored) - len(names)} of {len(stored)} on {device}" for device, names in wrong.items())
    places = "; ".join(f"on {device} in {', '.join(names)}" for device, names in wrong.items() if names)
    fault = f'gives other bits than `across="hardware"` promises, {places}' if places else None
    return Outcome(f"the stored digests across hardware: {counts}", {"digests": found, "mismatches": wrong}, fault)


EXPERIMENTS = {
    # First, while this process holds no GPU: some take one process at a time.
    "whole trainings": whole_trainings,
    "x @ identity": identity_product,
    "[[1.0]] @ [[1.0001]]": single_product,
    "A.T @ B and (B.T @ A).T": transposed_product,
    "convolution and float64": convolution,
    "summation order": summation_order,
    "index_add": index_add,
    "sparse mv": sparse_mv,
    "thread count": thread_count,
    "golden digests": golden_digests,
}
