"""What a probe found."""

from dataclasses import dataclass

_MOST_LISTED = 5


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The answer of `samebits.probe`. Print it for a summary."""

    distinct: int
    """Distinct outcomes. 0 if the first run raised; a later run that raises counts as one more."""
    runs: int
    """Runs made. The first that raises is the last."""
    differing: tuple[str, ...] = ()
    """The parts that differed, such as `result[0]` or `args[1].grad`."""
    max_ulps: float = 0
    """The largest gap from the first run in any floating-point element, in units in the last place."""
    max_abs: float = 0
    """The largest such gap in absolute terms."""
    warnings: tuple[str, ...] = ()
    """What the call warned of, each once."""
    raised: str | None = None
    """The error that the call raised."""
    kernels: tuple[str, ...] | None = None
    """The GPU kernels of one call, in order of first launch. None if they were not recorded."""
    cpu: "ProbeResult | None" = None
    """Control: the same call with its arguments on the CPU. None if it was not run there."""
    planted_noise_seen: bool = False
    """Control: single bits flipped in a copy of the output were noticed. False if the output has no bits to flip."""

    def __bool__(self) -> bool:
        raise TypeError("a ProbeResult is neither true nor false; test `.distinct == 1`")

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.differing:
            lines.append(f"  differs at: {_listed(self.differing, ', ')}")
        if self.raised and self.distinct:
            lines.append(f"  run {self.runs} raised {self.raised}")
        lines += [f"  warned: {message}" for message in self.warnings]
        if self.distinct > 1 and not self.warnings and not self.raised:
            lines.append("  PyTorch neither warned nor raised")
        if self.kernels:
            lines.append("  kernels: " + _listed(tuple(name[:100] for name in self.kernels), "\n           "))
        if self.cpu is not None:
            lines.append(f"  control, on CPU: {self.cpu._headline()}")
        if self.distinct:
            lines.append(f"  control, planted noise: {'seen' if self.planted_noise_seen else 'no bits to plant it in'}")
        return "\n".join(lines)

    def _headline(self) -> str:
        if not self.distinct:
            return f"raised {self.raised}"
        if self.distinct == 1:
            return f"no variation seen in {self.runs} runs"
        gap = f", up to {self.max_ulps:.6g} ulps ({self.max_abs:.2g}) apart" if self.max_ulps else ""
        return f"varies: {self.distinct} distinct outputs in {self.runs} runs{gap}"


def _listed(items: tuple[str, ...], separator: str) -> str:
    more = [f"and {len(items) - _MOST_LISTED} more"] if len(items) > _MOST_LISTED else []
    return separator.join([*items[:_MOST_LISTED], *more])
