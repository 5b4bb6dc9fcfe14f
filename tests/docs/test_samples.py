"""Runs the manual's code, and holds the output that it shows against the real one."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest
import torch

import samebits
from samebits.cli import main
from tests.distributed.pool import Pool
from tests.docs import given
from tests.docs.pages import PAGES, ROOT, blocks
from tests.tools.check.forking import Forks

# tests/tools/probe/test_probe.py runs the sample of probe.md, and checks what it prints.
APART = {"docs/guides/ranks.md", "docs/guides/testing.md", "docs/reference/probe.md"}


def run(page, samples):
    """In order and in one namespace, as a reader would. The block keeps `set_seed` from outlasting them."""
    supply = getattr(given, Path(page).stem.replace("-", "_"), None)
    names = dict(given.IMPORTED)
    with samebits.reproducible(0, deterministic=False, threads=torch.get_num_threads()):
        for sample, more in zip(samples, supply() if supply else [{}] * len(samples), strict=True):
            names |= more
            exec(compile(sample, page, "exec"), names)
    return names


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in APART])
def test_samples_run(page, tmp_path, monkeypatch, restored_precision):
    monkeypatch.chdir(tmp_path)
    run(page, blocks(page, "python"))
    assert not samebits.is_enabled()


def across_ranks(group):
    names = run("docs/guides/ranks.md", blocks("docs/guides/ranks.md", "python"))
    return samebits.digest([names["model"], names["loss"]]), list(names["rollouts"].items())


def test_samples_run_across_ranks():
    with Pool(2) as ranks:
        first, second = ranks.run(across_ranks)
    assert first == second
    assert first[1] == [((2, 0), 1), ((2, 1), 2), ((3, 0), 1), ((3, 1), 3)]


def test_the_samples_for_tests_pass(tmp_path):
    tests, assertions = blocks("docs/guides/testing.md", "python")
    run("docs/guides/testing.md", [assertions])
    (tmp_path / "test_it.py").write_text(f"import pytest\nfrom tests.docs.given import train\n{tests}")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "samebits.testing.plugin", "--samebits-update", tmp_path]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=ROOT, env=alone, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
    assert list((tmp_path / "golden").iterdir())


def shown(page):
    """The page's first command, and what follows it."""
    command, _, output = blocks(page, "console")[0].partition("\n")
    return command.removeprefix("$ "), output.strip()


def test_check_prints_what_the_manual_shows(tmp_path, monkeypatch):
    command, output = shown("README.md")
    program, name, script = shlex.split(command)
    assert (program, name) == ("samebits", "check")
    shutil.copytree((ROOT / script).parent, (tmp_path / script).parent)
    monkeypatch.chdir(tmp_path)
    with Forks("torch._dynamo") as forks:
        assert forks.check(script).stdout.strip() == output


def test_one_flipped_bit_grows(capsys):
    command, output = shown("docs/internals/concepts.md")
    runpy.run_path(str(ROOT / command.removeprefix("python ")), run_name="__main__")
    texts = capsys.readouterr().out.strip(), output
    real, printed = ([line.split() for line in text.splitlines()[2:]] for text in texts)
    # The figures depend on the CPU's instruction set.
    assert [row[:3] for row in real] == [row[:3] for row in printed]
    assert {float(figure) for row in real for figure in row[1:3]} == {0}
    assert real[0][3] == "1"
    assert float(real[-1][4]) > 1e4 * float(real[0][4]) > 0


@pytest.mark.parametrize("page", PAGES)
def test_commands_name_options_and_files_that_exist(page):
    for line in "".join(blocks(page, "sh", "console")).splitlines():
        if re.match(r"(\$ )?samebits ", line):
            _, name, *arguments = shlex.split(line.removeprefix("$ "), comments=True)
            with suppress(click.BadParameter):  # The files that it names are the reader's.
                main.commands[name].make_context(name, arguments)
        for path in re.findall(r"\b(?:benchmarks|examples)/\w+\.(?:py|ipynb)", line):
            assert (ROOT / path).is_file()
