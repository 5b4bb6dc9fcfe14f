"""Three kinds of float32 work with TF32 allowed: audit them, pin what the audit advises, and compare with float64.

python examples/tf32.py [--json]
"""

import argparse
import json
import time

import torch
from torch import nn

import samebits


class Rotation(nn.Module):
    """Turns points in small steps."""

    def __init__(self):
        super().__init__()
        axis = torch.tensor([[0, -0.3, 0.2], [0.3, 0, -0.1], [-0.2, 0.1, 0]], dtype=torch.float64)
        self.register_buffer("turn", torch.linalg.matrix_exp(axis).float())

    def forward(self, points):
        for _ in range(20):
            points = points @ self.turn
        return points


class Solver(nn.Module):
    """Conjugate gradients, for a matrix whose condition number is 1,000."""

    def __init__(self, size):
        super().__init__()
        basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
        self.register_buffer("matrix", (basis * torch.logspace(-3, 0, size, dtype=torch.float64) @ basis.T).float())

    def forward(self, wanted):
        x, residual, direction = torch.zeros_like(wanted), wanted, wanted
        for _ in range(250):
            size = residual.square().sum(0) + 1e-30
            image = self.matrix @ direction
            stride = size / ((direction * image).sum(0) + 1e-30)
            x, residual = x + stride * direction, residual - stride * image
            direction = residual + residual.square().sum(0) / size * direction
        return x


class Program(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(width, width), nn.GELU())))
        self.rotation, self.solver = Rotation(), Solver(width // 8)

    def forward(self, inputs):
        return {name: self.get_submodule(name)(x) for name, x in inputs.items()}


def errors(found, exact):
    return {name: float((found[name] - exact[name]).norm() / exact[name].norm()) for name in exact}


def milliseconds(module, x):
    times = []
    for _ in range(5):
        began = time.perf_counter()
        module(x).sum().item()
        times.append((time.perf_counter() - began) * 1e3)
    return min(times)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    device, width = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 256)
    model = Program(width).to(device)
    shapes = {"mlp": (2 * width, width), "rotation": (25 * width, 3), "solver": (width // 8, 64)}
    inputs = {name: torch.randn(shape).to(device) for name, shape in shapes.items()}
    exact = model.double()({name: x.double() for name, x in inputs.items()})
    model.float()

    def measure():
        return errors(model(inputs), exact) | {"mlp_ms": milliseconds(model.mlp, inputs["mlp"])}

    results = {"float32": measure()}
    torch.set_float32_matmul_precision("high")
    results["TF32"] = measure()
    with samebits.audit_precision() as audit:
        model(inputs)
    for advice in audit.advice:
        if advice.action == "pin":
            samebits.precision("ieee").pin(model.get_submodule(advice.module.partition(".")[2]))
    results["TF32, pinned"] = measure()

    if options.json:
        print(json.dumps({"audit": audit.to_dict(), "results": results}))
        return
    print(audit, end="\n\n")
    if audit.device is None:
        print("No GPU here has TF32, so the three runs below can't differ.")
    print(f"{'error in':14}" + "".join(f"{name:>10}" for name in shapes) + f"{'MLP, ms':>10}")
    for name, row in results.items():
        print(f"{name:14}" + "".join(f"{row[part]:10.1e}" for part in shapes) + f"{row['mlp_ms']:10.2f}")


if __name__ == "__main__":
    main()
