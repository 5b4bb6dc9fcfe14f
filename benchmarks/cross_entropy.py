"""Times the fused losses, forward and backward, beside PyTorch and Liger-Kernel: python benchmarks/cross_entropy.py

Prints CSV. A variant's time and memory are given over those of its `rival`, the Liger-Kernel call that makes the same
trade. Without that package its rows are left out.
"""

import argparse
import statistics
import sys
from functools import partial
from importlib.util import find_spec

import torch
from torch.nn import functional

from samebits import ops
from samebits.tools.bench.timing import Stopwatch

# Tokens, features and classes. The last vocabulary is odd, so its rows are not aligned.
SHAPES = ((8192, 4096, 128_256), (16_384, 2048, 32_000), (16_384, 768, 50_257))
RIVALS = {"samebits overwrite": "liger"}
PROJECTED_RIVALS = {"samebits": "liger float32", "samebits low_memory": "liger"}


def plain_variants(liger):
    variants = {
        "pytorch": functional.cross_entropy,
        "samebits": ops.fused_cross_entropy,
        "samebits overwrite": partial(ops.fused_cross_entropy, overwrite_logits=True),
    }
    return variants | ({"liger": liger.LigerCrossEntropyLoss()} if liger else {})


def projected_variants(liger):
    variants = {
        "pytorch": lambda x, weight, target: functional.cross_entropy(x @ weight.T, target),
        "samebits": ops.linear_cross_entropy,
        "samebits low_memory": partial(ops.linear_cross_entropy, low_memory=True),
    }
    for name, dtype in (("liger", None), ("liger float32", torch.float32)) if liger else ():
        loss = liger.LigerFusedLinearCrossEntropyLoss(accum_dtype=dtype)
        variants[name] = lambda x, weight, target, loss=loss: loss(weight, x, target)
    return variants


def measure(variants, values, target, rounds):
    """Each variant's median time, its peak memory above the inputs, and its last gradient's error against float32."""
    watch, times, found = Stopwatch(target.device), {name: [] for name in variants}, {}

    def gradient(loss_of, leaves):
        return torch.autograd.grad(loss_of(*leaves, target), leaves)[-1]

    exact = gradient(variants["pytorch"], [x.float().requires_grad_() for x in values])
    for turn in range(rounds + 1):
        for name, loss_of in variants.items():
            leaves = [x.clone().requires_grad_() for x in values]  # Some variants overwrite them.
            grad, ms, peak, _ = watch.time_and_memory(partial(gradient, loss_of, leaves))
            if turn:
                times[name].append(ms)
            if turn == rounds:
                found[name] = statistics.median(times[name]), peak or 0, float((grad - exact).norm() / exact.norm())
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="one shape that suits a CPU, to try the script")
    small, gpu, liger = parser.parse_args().small, torch.cuda.is_available(), None
    if not (gpu or small):
        parser.error("PyTorch sees no CUDA GPU; try --small")
    if gpu and find_spec("liger_kernel"):
        import liger_kernel.transformers as liger
    else:
        print("Leaving out Liger-Kernel, which needs a GPU and `pip install liger-kernel`.", file=sys.stderr)
    device, machine = ("cuda", torch.cuda.get_device_name()) if gpu else ("cpu", "CPU")
    print("workload,variant,ms,peak_mib,gradient_error,rival,time_over_rival,memory_over_rival,device,torch")
    for tokens, width, classes in [(32, 16, 100)] if small else SHAPES:
        torch.manual_seed(0)
        x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16)
        weight = torch.randn(classes, width, device=device, dtype=torch.bfloat16) / width**0.5
        target = torch.randint(classes, (tokens,), device=device)
        for workload, variants, values, rivals, rounds in (
            (f"cross_entropy {tokens}x{classes}", plain_variants(liger), [x @ weight.T], RIVALS, 15),
            (
                f"linear_cross_entropy {tokens}x{width}x{classes}",
                projected_variants(liger),
                [x, weight],
                PROJECTED_RIVALS,
                5,
            ),
        ):
            found = measure(variants, values, target, rounds)
            for name, (ms, peak, error) in found.items():
                rival, beside = found.get(rivals.get(name)), ",,"
                if rival:
                    # At least 1 MiB each, so that a few numbers for each token don't make a ratio.
                    beside = f"{rivals[name]},{ms / rival[0]:.3f},{max(peak, 1) / max(rival[1], 1):.3f}"
                print(
                    f"{workload},{name},{ms:.3f},{peak:.1f},{error:.2e},{beside},{machine},{torch.__version__}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
