"""What an audit costs a ResNet-50 run of 100 steps on a GPU, each in a fresh process: python benchmarks/auditing.py"""

import argparse
import subprocess
import sys
import time
from contextlib import nullcontext
from importlib.util import find_spec

import torch

import samebits

STEPS, BATCH = 100, 64


def one_run(audited):
    import torchvision

    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.randn(BATCH, 3, 224, 224, device="cuda"), torch.randint(1000, (BATCH,), device="cuda")
    torch.cuda.synchronize()
    began = time.perf_counter()
    with samebits.audit_precision() if audited else nullcontext() as audit:
        for _ in range(STEPS):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        torch.cuda.synchronize()
    print(time.perf_counter() - began)
    if audited:
        print(audit, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one-run", choices=["plain", "audited"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU")
    if find_spec("torchvision") is None:
        parser.error("it needs torchvision: pip install torchvision")
    if options.one_run:
        return one_run(options.one_run == "audited")
    print("workload,variant,seconds,ratio,device,torch")
    times = {}
    for variant in ("plain", "audited"):
        times[variant] = float(subprocess.check_output([sys.executable, __file__, "--one-run", variant]))
        figures = f"{times[variant]:.2f},{times[variant] / times['plain']:.3f}"
        print(f"ResNet-50,{variant},{figures},{torch.cuda.get_device_name()},{torch.__version__}")


if __name__ == "__main__":
    main()
