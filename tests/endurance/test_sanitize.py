"""sanitize.py, with a shell script that prints as compute-sanitizer does."""

import csv
import sys

import pytest

pytest.importorskip("triton")
from tests.endurance.sanitize import TOOLS, main

UNWRITTEN = """\
========= Uninitialized __global__ memory read of size 4 bytes
=========     at {}+0x70{}
=========     by thread (1,0,0) in block (0,0,0)
=========     Address 0x7f00
=========\x20
"""
RACE = """\
========= Error: Race reported between Write access at _scan+0x10 in scan.py:9
=========     and Read access at _scan+0x20 in scan.py:12 [4 hazards]
"""
OURS, THEIRS = UNWRITTEN.format("_scan", " in /src/scan.py:3"), UNWRITTEN.format("void gemm<int>(T1 *)", "")
FAKE = """\
#!/bin/sh
echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $2 $7" >> "${0%/*}/given"
/bin/cat "${0%/*}/printed"
"""
ENDED = '"median ties #0",3,1,0.1\n'


@pytest.fixture
def sanitize(capfd, monkeypatch, tmp_path):
    def run(printed, *arguments):
        (tmp_path / "printed").write_text(f"========= COMPUTE-SANITIZER\n{printed}========= ERROR SUMMARY: 0 errors\n")
        program = tmp_path / "compute-sanitizer"
        program.write_text(FAKE)
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        status = main(["median ties #0", *arguments])
        return status, list(csv.reader(capfd.readouterr().out.splitlines()))[1:]

    return run


def test_each_sanitizer_gets_the_script_with_no_caching_allocator(sanitize, tmp_path):
    sanitize(ENDED)
    given = (tmp_path / "given").read_text().splitlines()
    assert given == [f"1 {tool} {sys.executable}" for tool in TOOLS]


def test_a_clean_call_has_a_line_for_each_tool(sanitize):
    status, rows = sanitize(ENDED)
    assert status == 0
    assert [row[:3] for row in rows] == [
        [tool, "median ties #0", "0"] for tool in ("initcheck", "racecheck", "memcheck")
    ]


def test_reports_are_counted_by_kernel_and_only_ours_fail(sanitize):
    finding = "Uninitialized __global__ memory read of size 4 bytes"
    status, rows = sanitize(OURS + THEIRS + OURS + ENDED, "--tool", "initcheck")
    assert status == 1
    assert [row[2:] for row in rows] == [
        ["2", "yes", finding, "_scan", "scan.py:3"],
        ["1", "no", finding, "void gemm<int>(T1 *)", ""],
    ]
    assert sanitize(THEIRS + ENDED, "--tool", "initcheck")[0] == 0


def test_a_report_after_the_last_call_counts(sanitize):
    status, rows = sanitize(ENDED + RACE, "--tool", "racecheck")
    assert status == 1
    assert rows[1][1:] == ["", "1", "yes", "Error: Race reported between Write access", "_scan", "scan.py:9"]


def test_a_call_that_never_ended_is_no_pass(sanitize):
    assert sanitize("========= Error: Device not supported\n", "--tool", "memcheck")[0] == 2
