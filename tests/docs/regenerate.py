"""Rewrites the parts of the manual that follow from the code and the results: python -m tests.docs.regenerate"""

import inspect
import re
import subprocess
import sys
from importlib import import_module

import click

from samebits.cli import main
from tests.docs.pages import ROOT, text_of

MODULES = ("samebits", "samebits.ops", "samebits.distributed", "samebits.testing", "samebits.catalog")
# Users get these, and don't make them.
RETURNED = re.compile(r".*(Result|Audit|Error|Warning)|Cost|Entry")
START, END = "<!-- Generated: python -m tests.docs.regenerate -->\n", "<!-- End -->\n"


def summary(text):
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())


def call(name, value):
    if RETURNED.fullmatch(name):
        return name
    signature = inspect.signature(value)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return name + re.sub(r"<(RedOpType\.\w+): \d+>", lambda found: found[1].replace("RedOpType", "ReduceOp"), text)


def commands():
    for name, command in sorted(main.commands.items()):
        usage = command.collect_usage_pieces(click.Context(command))[1:]
        arguments = [*usage[:-2], "SCRIPT [ARGS]..."] if "SCRIPT" in "".join(usage) else usage
        options = [max(each.opts, key=len) for each in command.params if isinstance(each, click.Option)]
        yield f"- **`{' '.join(['samebits', name, *arguments])}`**: {summary(command.help)}"
        yield f"  Options: {', '.join(f'`{option}`' for option in options)}."


def names(module):
    yield from (f"## `{module.__name__}`", "")
    for name in sorted(module.__all__, key=str.lower):
        # An op's in-place form is listed with the op.
        in_place = name.endswith("_") and name[:-1] in module.__all__
        if not in_place and not inspect.ismodule(value := getattr(module, name)):
            also = f" and `{name}_`" if f"{name}_" in module.__all__ else ""
            yield f"- `{call(name, value)}`{also}: {summary(value.__doc__)}"


def api():
    return "\n\n".join("\n".join(names(import_module(name))) for name in MODULES)


def chart():
    command = [sys.executable, "benchmarks/table.py", "benchmarks/results/ops.csv", "--svg"]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def around(page, content):
    before, _, rest = text_of(page).partition(START)
    return f"{before}{START}\n{content}\n\n{END}{rest.partition(END)[2]}"


GENERATED = {
    "docs/reference/api.md": lambda page: around(page, api()),
    "docs/reference/commands.md": lambda page: around(page, "\n".join(commands())),
    "docs/reference/benchmarks.svg": lambda page: chart(),
}

if __name__ == "__main__":
    for page, fresh in GENERATED.items():
        (ROOT / page).write_text(fresh(page), encoding="utf-8")
