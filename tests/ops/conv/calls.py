"""Draws the arguments of convolutions."""

import random

import torch


def drawn(seed, dtype=torch.float32, widths=(1, 1, 2, 3, 7, 19), transposes=True):
    """The arguments of `torch.convolution`, in any rank and layout."""
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rank, groups = pick.randint(1, 3), pick.choice([1, 1, 2, 5, 18])
    channels, width = (1, 1) if seed % 4 == 0 else (pick.choice(widths) for _ in range(2))
    transposed = transposes and pick.random() < 0.3
    taps, stride, dilation = ([pick.randint(1, most) for _ in range(rank)] for most in (5 - rank, 3, 2))
    reach = [gap * (count - 1) + 1 for gap, count in zip(dilation, taps, strict=True)]
    padding = [pick.randint(0, (each - 1) // 2 if transposed else 2) for each in reach]
    sides = [each + pick.randint(0, (70, 12, 3)[rank - 1]) for each in reach]
    extra = [pick.randrange(step) if transposed else 0 for step in stride]

    def tensor(*shape):
        x = torch.randn(shape, generator=generator).to(dtype)
        layout = pick.choice(["dense", "dense", "channels last", "sliced"])
        if layout == "channels last":
            return x.movedim(1, -1).contiguous().movedim(-1, 1)
        return x.repeat_interleave(2, -1)[..., ::2] if layout == "sliced" else x

    x = tensor(pick.randint(1, 3), groups * channels, *sides)
    weight = tensor(*((groups * channels, width) if transposed else (groups * width, channels)), *taps)
    bias = torch.randn(groups * width, generator=generator).to(dtype)
    return x, weight, bias, stride, padding, dilation, transposed, extra, groups


def moved(args, *to):
    return [x.to(*to) if isinstance(x, torch.Tensor) else x for x in args]
