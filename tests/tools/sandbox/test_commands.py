"""What the commands may replace, and what they must leave."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import samebits
from samebits.cli import main, outputs
from samebits.formats.trace.frames import HEADER
from samebits.launcher import handover
from samebits.tools.bench.files import COLUMNS
from samebits.tools.record.folder import claimed_by_rank
from tests.tools.sandbox.places import python, snapshot, wait_until

SAMEBITS = [sys.executable, "-m", "samebits"]
# Stands for a recorded script: it writes one stream, and ends when its input does.
STREAM = f"""import json, os, sys
open(json.loads(os.environ["SAMEBITS_RECORD"])["path"] + "/" + sys.argv[1] + ".stream", "wb").write({HEADER!r})
print("began", flush=True)
sys.stdin.read()
"""


def record(name, *words, **variables):
    command = [*SAMEBITS, "record", "-o", "trace", "--", *python(STREAM), name, *words]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)
    process.stdout.readline()
    return process


def streams(work):
    """Less the recorder's own, which are named after a process id."""
    return {str(path.relative_to(work / "trace"))[:-7] for path in work.glob("trace/**/[a-z]*.stream")}


@pytest.mark.parametrize(
    "words",
    [
        ["check", "--html", "link", "--", "touch", "ran"],
        ["precision", "--html", "ckpt", "--", "touch", "ran"],
        ["diff", "--html", "ckpt", "a", "b"],
        ["bench", "--csv", "results.csv"],
    ],
)
def test_an_output_is_refused_before_it_replaces_a_users_file(work, words):
    before = snapshot(work)
    done = CliRunner().invoke(main, words)
    assert done.exit_code == 2 and f"{words[2]!r} exists and is not a" in done.output and snapshot(work) == before


def test_an_output_replaces_one_of_its_own_kind(work):
    page, table = work / "page.html", work / "table.csv"
    page.touch()
    for text in (samebits.PrecisionAudit().to_html(), "second"):
        outputs.write_page(page, text)
    with pytest.raises(samebits.SamebitsError, match="exists and is not a page"):
        outputs.write_page(page, "third")
    assert page.read_text() == "second"

    table.write_text(",".join(COLUMNS))
    outputs.TIMINGS.open(table).close()
    assert not table.read_text()


def test_a_report_replaces_no_other_file(work):
    (work / "reproducibility_report.json").write_text('{"mine": 1}')
    with pytest.raises(samebits.SamebitsError, match="exists and is no report"), samebits.reproducible(run_dir=work):
        pass
    assert (work / "reproducibility_report.json").read_text() == '{"mine": 1}'


def test_a_recording_under_way_is_left_alone_and_an_earlier_one_is_moved(work):
    first = record("first")
    second = record("second")
    assert "Another process is recording to 'trace'" in second.communicate()[1] and second.returncode == 2
    with pytest.raises(samebits.SamebitsError, match="Another process is recording"), samebits.record("trace"):
        pass
    first.communicate()
    assert f"is now in {work}/trace/earlier-1" in record("third").communicate()[1]
    assert streams(work) == {"earlier-1/first", "third"}
    with claimed_by_rank("trace", 0, 1):
        assert "Another process is recording" in record("fourth").communicate()[1]
    assert streams(work) == {"earlier-1/first", "earlier-2/third"}


def test_the_commands_of_one_job_share_a_trace(work):
    ranks = [record(f"r{rank}", RANK=str(rank), WORLD_SIZE="2") for rank in range(2)]
    assert ranks[0].communicate()[1] == ""
    assert "Another process" in record("next", RANK="0", WORLD_SIZE="2").communicate()[1]
    assert ranks[1].communicate()[1] == ""
    for node in [record(f"n{node}", "--nnodes=2", "--node-rank", str(node)) for node in range(2)]:
        node.communicate()
    assert streams(work) == {"earlier-1/r0", "earlier-1/r1", "n0", "n1"}


def test_ranks_move_only_their_own_streams_and_to_one_place(work):
    def job(*ranks):
        for rank in ranks:
            with claimed_by_rank("trace", rank, len(ranks)):
                (stream := work / f"trace/rank{rank}.stream").write_bytes(HEADER)
                os.utime(stream, (1e9, 1e9))

    job(0, 1, 2)
    job(1, 0)
    assert streams(work) == {"rank0", "rank1", *(f"earlier-1/rank{rank}" for rank in range(3))}
    (work / "trace/rank0.stream").write_text("the user's")
    with pytest.raises(samebits.SamebitsError, match="is no part of a trace"):
        job(0)


@pytest.mark.parametrize("words", [["record", "-o", "."], ["precision"]])
def test_a_script_that_is_cut_short_changes_no_file_and_a_whole_one_does(work, words):
    script = ["--", *python("open('ckpt', 'w').write('new'); print('said')")]
    done = subprocess.run([*SAMEBITS, *words, "--stop-after", "1", *script], capture_output=True, text=True)
    assert (work / "ckpt").read_text() == "ckpt" and "said" in done.stdout and "1 file were undone" in done.stderr
    subprocess.run([*SAMEBITS, *words, *script], capture_output=True)
    assert (work / "ckpt").read_text() == "new"


def test_ctrl_c_reaches_a_script_that_would_be_cut_short_and_its_trace_is_kept(work):
    code = "open('ckpt', 'w').close()\ntry:\n" + "".join(f" {line}\n" for line in STREAM.splitlines())
    code += "except KeyboardInterrupt:\n sys.exit(7)"
    command = [*SAMEBITS, "record", "-o", "trace", "--stop-after", "1", "--", *python(code), "only"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: any(name.endswith("only") for name in streams(work)))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 7
    assert "only" in streams(work) and (work / "ckpt").read_text() == "ckpt"


def test_check_on_windows_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(handover, "os", SimpleNamespace(name="nt"))
    monkeypatch.setitem(sys.modules, "samebits.tools._sandbox.running", None)
    result = CliRunner().invoke(main, ["check", "train.py"])
    assert result.exit_code == 2 and "needs Linux or macOS" in result.output
