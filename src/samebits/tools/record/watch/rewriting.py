"""Sees what no hook can: walks through sets, calls of `hash`, draws from generator objects, shared lists, branches.

The user's own files are compiled with a call around each such expression. Only a check's later runs do this, to explain
a difference that the script has already shown as written.
"""

import ast
import builtins
import sys
from collections import Counter, deque
from collections.abc import Callable
from datetime import date
from functools import partial
from importlib.machinery import SourceFileLoader
from types import CodeType, SimpleNamespace
from typing import Any

from samebits._patching import Patcher
from samebits.tools.record import hooks, places, state
from samebits.tools.record.places import Place
from samebits.tools.record.watch import clock, draws, threads
from samebits.tools.record.watch.order import note_order

_patch = Patcher("recorder", "compile the user's files with hooks, for an experiment")
_NAME = "__samebits__"
_WALKERS = frozenset(
    """list tuple enumerate zip iter map filter sum join extend fromkeys fromiter array chain deque islice reduce dict
    Counter OrderedDict ModuleList ParameterList Series SGD Adam AdamW tqdm imap starmap product combinations
    permutations cycle writelines""".split()  # noqa: SIM905
)
_IGNORE_ORDER = frozenset(("sorted", "set", "frozenset", "any", "all", "len"))
_DRAWS = frozenset(
    """random rand randn randint randrange integers normal standard_normal uniform gauss choice choices sample shuffle
    permutation permuted binomial poisson beta gamma exponential lognormal multivariate_normal multinomial dirichlet
    laplace gumbel logistic geometric triangular random_sample standard_t standard_gamma standard_exponential bytes
    normalvariate lognormvariate expovariate betavariate gammavariate getrandbits randbytes""".split()  # noqa: SIM905
)
_DATES = ("now", "utcnow", "today")
_COMPILERS = ("jit", "script", "compile", "vectorize", "Kernel", "autotune")
_MOST_DEPTH = 3
# The work of each line: a loop's turns, or the numbers drawn.
_work: Counter[tuple[str, int]] = Counter()


def install() -> None:
    _patch.set(builtins, _NAME, SimpleNamespace(walk=_walk, method=_method, seed=_seed, test=_test, turn=_turn))
    _patch.wrap(SourceFileLoader, "get_code", _get_code)
    sys.addaudithook(_run_script)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file
        self._harmless: set[ast.AST] = set()

    def _around(self, hook: str, node: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(_NAME, ast.Load()), hook, ast.Load())
        call = ast.Call(function, [node, ast.Constant(self._file), ast.Constant(node.lineno)], [])
        return ast.copy_location(call, node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        compiled = any(word in ast.unparse(decorator) for decorator in node.decorator_list for word in _COMPILERS)
        return node if compiled else self.generic_visit(node)

    def visit_SetComp(self, node: ast.SetComp) -> ast.AST:
        self._harmless.update(node.generators)
        return self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        if node not in self._harmless:
            node.iter = self._around("walk", node.iter)
        return node

    visit_comprehension = visit_For

    def visit_If(self, node: ast.If | ast.While) -> ast.AST:
        self.generic_visit(node)
        loops = isinstance(node, ast.While) or isinstance(node.body[-1], ast.Break | ast.Return)
        node.test = self._around("turn" if loops else "test", node.test)
        return node

    visit_While = visit_If

    def visit_Starred(self, node: ast.Starred | ast.YieldFrom) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node, ast.YieldFrom) or isinstance(node.ctx, ast.Load):
            node.value = self._around("walk", node.value)
        return node

    visit_YieldFrom = visit_Starred

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        # With a key, `sorted` leaves ties in the order they came.
        breaks_ties = name in ("sorted", "min", "max") and any(keyword.arg == "key" for keyword in node.keywords)
        if name in _IGNORE_ORDER and not breaks_ties:
            for argument in node.args:
                self._harmless.update([argument, *getattr(argument, "generators", ())])
        self.generic_visit(node)
        if (name in _WALKERS or breaks_ties) and node not in self._harmless:
            node.args = [a if isinstance(a, ast.Starred) else self._around("walk", a) for a in node.args]
        if name in (*_DRAWS, *_DATES, "pop", "append", "extend") and isinstance(node.func, ast.Attribute):
            node.func = self._around("method", node.func)
        elif name in ("SeedSequence", "PCG64", "MT19937") and node.args:
            node.args[0] = node.args[0] if isinstance(node.args[0], ast.Starred) else self._around("seed", node.args[0])
        elif name == "hash" and isinstance(node.func, ast.Name):
            node.func = self._around("method", node.func)
        return node


def _compile(file: str) -> CodeType:
    with open(file, "rb") as text:
        tree = _Rewriter(file).visit(ast.parse(text.read(), file))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)  # type: ignore[no-any-return]


def _get_code(original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
    ours = name.partition(".")[0] in ("torch", "numpy", "triton")
    return _compile(loader.path) if not ours and places.is_users(loader.path) else original(loader, name)


def _run_script(event: str, args: tuple[Any, ...]) -> None:
    # Python compiles the script in C, with no hook but this event just before.
    if event == "cpython.run_file" and args[0].endswith(".py") and places.is_users(args[0]):
        main = vars(sys.modules["__main__"])
        main.update(__file__=args[0], __cached__=None, __loader__=SourceFileLoader("__main__", args[0]))
        exec(_compile(args[0]), main)
        raise SystemExit(0)


def _identity(value: Any, depth: int = _MOST_DEPTH) -> str:
    """Text that stands for an object in any process, as its address doesn't."""
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if hasattr(value, "tolist") and hasattr(value, "flatten"):
        return draws.fingerprint(value.flatten()[:64])
    if not depth or hasattr(value, "__qualname__"):
        return str(getattr(value, "__qualname__", type(value).__qualname__))
    if isinstance(value, set | frozenset):
        return repr(sorted(_identity(item, depth - 1) for item in value))
    if isinstance(value, list | tuple):
        return repr([_identity(item, depth - 1) for item in value[:64]])
    if isinstance(value, dict):
        return repr(sorted(_identity(item, depth - 1) for item in value.values()))
    if hasattr(value, "__fspath__"):
        return str(value)
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return type(value).__qualname__ + _identity(getattr(value, "__dict__", slots), depth)


def _hashes_by_address(item: object) -> bool:
    if isinstance(item, tuple | frozenset):
        return any(map(_hashes_by_address, item))
    return item is not None and (getattr(type(item), "__hash__", None) is object.__hash__ or hasattr(item, "grad_fn"))


def _walk(value: Any, file: str, line: int) -> Any:
    if type(value) is range and not (state.is_compiling() or state.thread.loading):
        _work[file, line] += (value.stop - value.start) // value.step
    if type(value) not in (set, frozenset) or hooks.session is None or state.is_compiling():
        return value
    place = places.at(file, line)
    by_address = any(_hashes_by_address(item) for item in value)
    kind = "objects" if by_address else "set"
    with state.unwatched():
        if hooks.wanted("walk", place, ""):
            note_order(kind, place, [_identity(item) for item in value])
        return sorted(value, key=_identity) if hooks.intervenes(kind, place) else value


def _hash(place: Place, value: Any) -> int:
    # A class's own `__hash__` only places it in a table.
    if sys._getframe(1).f_code.co_name == "__hash__":
        return hash(value)
    hooks.note("hash", place, "", str(hash(value)))
    return int(draws.fingerprint(_identity(value)), 16) >> 1 if hooks.intervenes("hash", place) else hash(value)


def _test(value: Any, file: str, line: int) -> Any:
    if state.is_compiling():
        return value
    outcome = bool(value)
    if not state.thread.loading:
        hooks.note("test", places.at(file, line), str(outcome), most=1)
    return outcome


def _turn(value: Any, file: str, line: int) -> Any:
    if not (state.is_compiling() or state.thread.loading):
        _work[file, line] += 1
    return _test(value, file, line)


def note_work() -> None:
    for (file, line), count in list(_work.items()):
        hooks.note("work", places.at(file, line), "", str(count))
    _work.clear()


def _seed(value: Any, file: str, line: int) -> Any:
    return None if value is None else draws.seeded("numpy", value, is_global=False)


def _pop(items: set[Any], file: str, line: int) -> Any:
    ordered = _walk(items, file, line)
    if ordered is items or not items:
        return items.pop()
    items.remove(ordered[0])
    return ordered[0]


def _method(method: Any, file: str, line: int) -> Any:
    if state.is_compiling():
        return method
    if method is hash:
        return partial(_hash, places.at(file, line))
    owner = getattr(method, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, date):
        return partial(clock.read_date, method)
    if type(owner) is set:
        return partial(_pop, owner, file, line)
    if isinstance(owner, list | deque):
        if method.__name__ != "pop":
            threads.appending(owner, places.at(file, line))
        return method
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(owner).__mro__}
    drawn = kinds & {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState")}
    # The functions of the global generators are watched already.
    if not drawn or hasattr(method, "__wrapped__") or ("random", "SystemRandom") in kinds:
        return method
    name, place = f"{min(drawn)[0]} generator at {id(owner):#x}", places.at(file, line)

    def draw(*args: Any, **kwargs: Any) -> Any:
        drawn = draws.python_draw(name, owner, place, lambda: method(*args, **kwargs))
        if not state.thread.loading and type(size := getattr(drawn, "size", 1)) is int:
            _work[file, line] += size
        return drawn

    return draw
