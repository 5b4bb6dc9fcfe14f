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
PAGE_OF = {
    "run": "launcher",
    "diff": "../guides/differences",
    "check": "../guides/differences",
    "record": "comparison",
    "bench": "commands",
    "doctor": "json",
    "precision": "../guides/precision",
}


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
    yield from ("## Commands", "", "| Command | Options | Does |", "|---|---|---|")
    for name, command in sorted(main.commands.items()):
        usage = " ".join(command.collect_usage_pieces(click.Context(command))[1:]).replace("|", r"\|")
        options = [max(each.opts, key=len) for each in command.params if isinstance(each, click.Option)]
        link = f"[`{f'samebits {name} {usage}'.strip()}`]({PAGE_OF.get(name, name)}.md)"
        yield f"| {link} | {' '.join(f'`{option}`' for option in options)} | {summary(command.help)} |"


def names(module):
    yield from ("", f"## `{module.__name__}`", "", "| Name | Does |", "|---|---|")
    for name in sorted(module.__all__, key=str.lower):
        if not inspect.ismodule(value := getattr(module, name)):
            yield f"| `{call(name, value)}` | {summary(value.__doc__)} |"


def reference():
    return "\n".join([*commands(), *(line for name in MODULES for line in names(import_module(name)))]) + "\n"


def results(option):
    command = [sys.executable, "benchmarks/table.py", "benchmarks/results/ops.csv", option]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def around(page, content):
    before, _, rest = text_of(page).partition(START)
    return f"{before}{START}\n{content}\n{END}{rest.partition(END)[2]}"


GENERATED = {
    "docs/reference/api.md": lambda page: around(page, reference()),
    "docs/reference/benchmarks.md": lambda page: around(page, results("--all")),
    "docs/reference/benchmarks.svg": lambda page: results("--svg"),
}

if __name__ == "__main__":
    for page, fresh in GENERATED.items():
        (ROOT / page).write_text(fresh(page), encoding="utf-8")
