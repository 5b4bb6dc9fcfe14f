"""Correctly rounded `**`, `math.cos` and their kin for schedules and optimizers. A C library's last bit is its own.

Python's `math` itself stays, since compilers know its functions by identity and these take some 30 us a call.
"""

import __future__

import ast
import functools
import inspect
import math
import textwrap
from types import ModuleType
from typing import Any

from samebits._patching import Function, Patcher, ignore
from samebits.runtime import level
from samebits.runtime.level import Level

_NO_ANNOTATIONS = __future__.annotations.compiler_flag
_FUNCTIONS = ("cos", "sin", "tanh", "exp", "log")
# Modules whose `math` is replaced.
WITH_MATH = (
    *("torch.optim.lr_scheduler", "torch.optim.swa_utils", "transformers.optimization", "diffusers.optimization"),
    *("timm.scheduler.cosine_lr", "timm.scheduler.tanh_lr"),
)
# By module, the functions whose `**` is replaced.
WITH_POWERS = {
    "torch.optim.lr_scheduler": """
        StepLR._get_closed_form_lr MultiStepLR.get_lr MultiStepLR._get_closed_form_lr ExponentialLR._get_closed_form_lr
        PolynomialLR.get_lr PolynomialLR._get_closed_form_lr CyclicLR._exp_range_scale_fn
    """,
    "torch.optim._functional": "sparse_adam",
    "torch.nn.init": "calculate_gain",
    "transformers.optimization": "_get_polynomial_decay_schedule_with_warmup_lr_lambda Adafactor._rms",
}

_patch = Patcher("mode", "round a schedule's powers and cosines alike on every machine", if_missing=ignore)


def install() -> None:
    portable = ModuleType("math")
    vars(portable).update(vars(math), pow=_pow, **{name: functools.partial(_call, name) for name in _FUNCTIONS})
    for module in WITH_MATH:
        _patch.replace(module, "math", lambda _: portable)
    for module, names in WITH_POWERS.items():
        for name in names.split():
            _patch.replace(module, name, _choosing)


def _choosing(original: Function) -> Any:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return (with_exact_powers(original) if level.current is Level.HARDWARE else original)(*args, **kwargs)

    function.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    is_static = "." in original.__qualname__ and original.__code__.co_varnames[:1] != ("self",)
    return staticmethod(function) if is_static else function


def power(base: Any, exponent: Any) -> Any:
    # For Python's errors and types, and for tensors.
    usual = base**exponent
    if not _is_rounded(usual):
        return usual
    return base * base if exponent == 2 and isinstance(base, float) else _rounded("power", base, exponent)


def _pow(base: Any, exponent: Any) -> Any:
    usual = math.pow(base, exponent)
    return power(float(base), float(exponent)) if level.current is Level.HARDWARE else usual


def _call(name: str, x: Any, *base: Any) -> Any:
    usual = getattr(math, name)(x, *base)
    if level.current < Level.HARDWARE or not _is_rounded(usual):
        return usual
    return _rounded(name, float(x)) / _rounded(name, float(*base)) if base else _rounded(name, float(x))


def _is_rounded(x: object) -> bool:
    return isinstance(x, float) and 0 < abs(x) < math.inf


@functools.lru_cache(256)
def _rounded(name: str, *numbers: float) -> float:
    return float(getattr(_integer_arithmetic(), name)(*map(float, numbers)))


@functools.cache
def _integer_arithmetic() -> Any:
    import mpmath

    context = mpmath.MPContext()
    context.prec = 160
    return context


class _Powers(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        return ast.copy_location(ast.Call(ast.Name("_exact_power", ast.Load()), [node.left, node.right], []), node)


@functools.cache
def with_exact_powers(function: Function) -> Function:
    """The function, compiled again from its source with `power` for each `**`. Python has no hook for a float's."""
    lines, first = inspect.getsourcelines(function)
    tree: Any = ast.increment_lineno(_Powers().visit(ast.parse(textwrap.dedent("".join(lines)))), first - 1)
    tree.body[0].decorator_list = []
    names = function.__globals__ | {"_exact_power": power}
    exec(compile(ast.fix_missing_locations(tree), function.__code__.co_filename, "exec", _NO_ANNOTATIONS), names)
    return names[function.__name__]  # type: ignore[no-any-return]
