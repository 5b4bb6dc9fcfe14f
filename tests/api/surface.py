"""The public API as lines of text. `python -m tests.api.surface` adds what is new to `public.txt`."""

import dataclasses
import inspect
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click

import samebits
from samebits.cli import main

STORED = Path(__file__).with_name("public.txt")
CALLBACKS = [f"samebits.integrations.{name}" for name in ("lightning", "pytorch_lightning", "transformers")]
PROTOCOL = {"__bool__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__"}


def parameters(function):
    """With `/` after each that is positional only, and `*` before each that is by keyword only."""
    marks = {"POSITIONAL_ONLY": "{}/", "KEYWORD_ONLY": "*{}", "VAR_POSITIONAL": "*...", "VAR_KEYWORD": "**..."}
    found = [
        marks.get(each.kind.name, "{}").format(name) + ("" if each.default is each.empty else f"={shown(each.default)}")
        for name, each in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return f"({', '.join(found)})"


def shown(default):
    return getattr(default, "__name__", None) or repr(default).replace(" ", "")


def is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("samebits.")


def is_foreign(base):
    return base is not object and not is_ours(base)


def members(name, kind, seen):
    """Also those of the results within a result, which have no public name of their own."""
    seen.add(kind)
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            for word in re.findall(r"\w+", str(field.type)):
                home = next(base for base in kind.__mro__ if field.name in inspect.get_annotations(base))
                inner = getattr(sys.modules[home.__module__], word, None)
                if is_ours(inner) and inner not in seen:
                    yield from members(f"{name}.{field.name}", inner, seen)
    ours = list(filter(is_ours, kind.__mro__))
    yield from (f"{name} is a {base.__name__}" for each in ours for base in each.__bases__ if is_foreign(base))
    for member in {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}:
        if not member.startswith("_") or member in PROTOCOL:
            value = getattr(kind, member, None)
            yield f"{name}.{member}{parameters(value) if inspect.isroutine(value) else ''}"


def names(module):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from names(value)
        elif inspect.isclass(value):
            made_by_us = dataclasses.is_dataclass(value) or issubclass(value, Exception)
            yield name if made_by_us else name + parameters(value)
            yield from members(name, value, set())
        else:
            yield name + parameters(value)


def commands(name, command):
    yield name
    for place, each in enumerate(each for each in command.params if isinstance(each, click.Argument)):
        count = "any number" if each.nargs < 0 else "required" if each.required else "optional"
        yield f"{name} argument {place}: {count}"
    for each in (each for each in command.params if isinstance(each, click.Option)):
        default = f" = {each.default}" if type(each.default) in (int, float) else ""
        for flag in each.opts:
            values = [f" {word}" for word in getattr(each.type, "choices", ["VALUE"])]
            for value in [""] if each.is_flag else values:
                yield f"{name} {flag}{value}{default}{'...' * each.multiple}{' required' * each.required}"
    for word, each in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", each)


def callbacks():
    """Their hooks are the framework's to call, so only the constructors count."""
    for module in map(import_module, filter(is_installed, CALLBACKS)):
        yield from (f"{module.__name__}.{name}{parameters(getattr(module, name))}" for name in module.__all__)


def is_installed(name):
    return not name.startswith("samebits.integrations.") or find_spec(name.split(".")[2]) is not None


def current():
    return {*names(samebits), *callbacks(), *commands("samebits", main)}


def stored():
    return set(filter(is_installed, STORED.read_text().splitlines()))


def extends(new, old):
    """Whether every call that fitted the old line fits the new one, and means the same."""
    (new_name, _, after), (old_name, _, before) = new.partition("("), old.partition("(")
    if new_name != old_name or not (before and after):
        return new == old
    before, after = (text[:-1].split(", ") if text != ")" else [] for text in (before, after))
    positional = [each for each in before if not each.startswith("*")]
    optional = all("=" in each or each.endswith("...") for each in set(after) - set(before))
    return after[: len(positional)] == positional and set(before) <= set(after) and optional


def broken(before, now):
    return sorted(old for old in before - now if not any(extends(new, old) for new in now - before))


if __name__ == "__main__":
    if not all(map(is_installed, CALLBACKS)):
        sys.exit("Install the dev extra first, or the callbacks would drop out of the list.")
    if lost := broken(stored(), current()):
        sys.exit("\n  ".join(["Users rely on these, so put them back:", *lost]))
    STORED.write_text("".join(f"{line}\n" for line in sorted(current())))
