"""The commands here are shells and bare Pythons, so that no test pays for importing torch."""

import os
import random
import resource
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from samebits.errors import SamebitsError
from samebits.tools._sandbox.running import Sandbox
from tests.tools.sandbox.places import CALLER, WAYS, alive, caller, python, snapshot, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="overlays and seccomp are Linux's")

DAMAGE = """
import mmap, os, shutil, sqlite3
open("results.csv", "w").write("new")
open("../outside.txt", "a").write("more")
open("part", "w").write("checkpoint"); os.replace("part", "ckpt")
with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:1] = b"M"
open("opened", "r+").close()
open("link", "w").write("through")
os.chmod("mode", 0o400)
shutil.rmtree("data"); os.mkdir("data"); open("data/b", "w").write("anew")
os.makedirs("new/deep"); open("new/deep/file", "w").write("deep"); os.symlink("deep", "new/link")
with sqlite3.connect("new/db") as db:
    db.execute("create table t (x)")
open("../folder/trace", "w").write("kept")
"""


@pytest.fixture(params=WAYS)
def sandbox(request, work, monkeypatch):
    monkeypatch.setenv("SAMEBITS_SANDBOX", request.param)
    with Sandbox(work.parent / "folder") as sandbox:
        if sandbox.way != request.param:
            pytest.skip(f"this system refuses the {request.param} way")
        yield sandbox


def run(sandbox, command, on_top_of={}):  # noqa: B006
    """What it wrote, by relative name; what it printed; and the result itself."""
    folder = Path.cwd().parent / "folder"
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    done = sandbox.run(argv, os.environ, folder / "log.out", folder / os.urandom(4).hex(), on_top_of)
    assert done.status == 0, (folder / "log.err").read_text()
    written = {os.path.relpath(path): file and file.read_bytes() for path, file in done.written.items()}
    return written, (folder / "log.out").read_text(), done


def test_what_python_writes_is_listed_and_undone(sandbox, work):
    way, before = sandbox.way, snapshot(work)
    written, _, first = run(sandbox, python(DAMAGE))
    assert snapshot(work) == before and sandbox.way == way
    assert written.pop("new/db").startswith(b"SQLite")
    assert written == {
        "results.csv": b"new",
        "../outside.txt": b"outsidemore",
        "ckpt": b"checkpoint",
        "mapped": b"Mapped",
        "target": b"through",
        "data/a": None,
        "data/b": b"anew",
        "data/sub/c": None,
        "new/deep/file": b"deep",
    }
    assert str(first.written[str(work / "ckpt")]).endswith(str(work / "ckpt"))
    assert (work.parent / "folder/trace").read_text() == "kept"
    assert bool(sandbox.unprotected) == (way == "python")

    again = """import os
print(open("ckpt").read(), os.path.exists("data/a"), open("new/deep/file", "r+").read())
open("results.csv", "a").write("er"); os.remove("new/db")"""
    written, output, _ = run(sandbox, python(again), first.written)
    assert output == "checkpoint False deep\n" and written == {"results.csv": b"newer", "new/db": None}
    assert snapshot(work) == before


@pytest.mark.parametrize("sandbox", WAYS[:2], indirect=True)
def test_other_programs_and_shared_memory_are_covered(sandbox, work):
    way, before, shared = sandbox.way, snapshot(work), Path(f"/dev/shm/samebits-test-{os.getpid()}")
    script = f"sed -i s/c/C/ ckpt; truncate -s 1 mapped; env -i sh -c ': > results.csv'; echo x > {shared}"
    written, _, _ = run(sandbox, f"{script}; echo y > /dev/null; echo z >> /dev/stderr; mkfifo pipe")
    assert written == {"ckpt": b"Ckpt", "mapped": b"m", "results.csv": b"", os.path.relpath(shared): b"x\n"}
    assert snapshot(work) == before and not shared.exists() and sandbox.way == way


@pytest.mark.parametrize("sandbox", WAYS[:1], indirect=True)
def test_under_an_overlay_the_real_files_never_change_and_servers_are_reached(sandbox, work):

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(work / "s"))
        server.listen()
        code = """import socket
socket.socket(socket.AF_UNIX).connect("s")
open("ckpt", "w").write("new")"""
        changed = (work / "ckpt").stat().st_ctime_ns
        assert run(sandbox, python(code))[0] == {"ckpt": b"new"}
    assert (work / "ckpt").stat().st_ctime_ns == changed


@pytest.mark.parametrize("sandbox", WAYS[:1], indirect=True)
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("os.rename('data/sub', 'moved')", {"data/sub/c": None, "moved/c": b"data/sub/c"}),
        ("open('twin', 'w').write('x'); assert open('other_twin').read() == 'x'", {"twin": b"x"}),
        ("os.rename('ckpt', '../folder/ckpt')", {"ckpt": None}),
    ],
)
def test_what_an_overlay_would_get_wrong_is_run_with_the_journal(sandbox, work, code, expected):
    before = snapshot(work)
    written, output, _ = run(sandbox, python(f"import os; print(1, flush=True); open('../folder/once', 'x'); {code}"))
    assert (written, output, sandbox.way) == (expected, "1\n", "journal") and snapshot(work) == before


def test_random_changes_act_as_on_a_plain_folder_and_are_undone(sandbox, work, tmp_path_factory):
    names = ["ckpt", "twin", "link", "data", "data/a", "data/sub", "data/sub/c", "n", "n/a", "n/sub", "n/sub/c"]
    calls = [
        "open({0!r}, 'w').write('{2}')",
        "open({0!r}, 'a').write('{2}')",
        "os.remove({0!r})",
        "os.mkdir({0!r})",
        "shutil.rmtree({0!r})",
        "os.replace({0!r}, {1!r})",
        "os.replace({0!r}, {1!r})",
        "os.link({0!r}, {1!r})",
        "os.symlink({0!r}, {1!r})",
        "os.chmod({0!r}, 0o750)",
    ]
    before = snapshot(work)
    for seed in range(int(os.environ.get("SANDBOX_SEEDS", 2))):
        draw = random.Random(seed)
        lines = [draw.choice(calls).format(*draw.sample(names, 2), step) for step in range(draw.choice([6, 20, 60]))]
        code = "import os, shutil\n" + "".join(f"try: {line}\nexcept OSError: print('refused')\n" for line in lines)
        plain = tmp_path_factory.mktemp("plain") / "work"
        subprocess.run(["cp", "-a", work, plain], check=True)
        expected = subprocess.check_output(python(code), cwd=plain, text=True)
        with Sandbox(work.parent / "folder") as fresh:
            written, output, _ = run(fresh, python(code))
        assert output == expected and snapshot(work) == before, seed
        contents = {name: data for name, data in (regular(work) | written).items() if data is not None}
        # A change through one name of a file is listed under that name.
        assert contents | {"other_twin": b""} == regular(plain) | {"other_twin": b""}, seed


def regular(folder):
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if not path.is_symlink()}


def test_modules_are_compiled_once_and_leave_nothing(sandbox, work, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (work / "helper.py").write_text("")
    command = python("import os; print(os.path.isdir('__pycache__')); import helper")
    assert [run(sandbox, command)[:2] for _ in range(2)] == [({}, "False\n"), ({}, "True\n")]
    assert not (work / "__pycache__").exists()


@pytest.mark.parametrize("sandbox", WAYS[:2], indirect=True)
def test_a_large_file_is_copied_only_if_opened_for_writing_and_then_without_its_holes(sandbox, work):
    with (work / "huge").open("wb") as file:
        file.truncate(2**40)
    assert run(sandbox, python("open('huge').read(1); open('huge', 'r+').read(1)"))[0] == {}
    assert (work / "huge").stat().st_blocks < 100


@pytest.mark.parametrize("sandbox", WAYS[:1], indirect=True)
def test_status_and_a_command_that_cannot_start(sandbox, work):
    folder = work.parent / "folder"
    assert sandbox.run(["sh", "-c", "kill -9 $$"], os.environ, folder / "log", folder / "a").status == -9
    with pytest.raises(SamebitsError, match="Can't start 'no-such-program': No such file"):
        sandbox.run(["no-such-program"], os.environ, folder / "log", folder / "b")


def test_an_unknown_way_is_named(work, monkeypatch):
    monkeypatch.setenv("SAMEBITS_SANDBOX", "none")
    with pytest.raises(SamebitsError, match="is 'none'; give one of overlay, journal, python"), Sandbox(work):
        pass


# An orphan in a session of its own, with no environment to be known by.
STUCK = (
    "echo new > ckpt; rm results.csv; mv data/a made; (setsid env -i sh -c 'echo $$ > ../folder/pid; exec sleep 99' &)"
)


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_however_it_ends_files_are_as_before_and_no_process_is_left(work, way, ending):
    before, pid = snapshot(work), work.parent / "folder/pid"
    wait = "sleep 99" if ending else f"until [ -s {pid} ]; do sleep .01; done"
    with caller(way, f"{STUCK}; {wait}") as process:
        wait_until(lambda: pid.exists() and pid.read_text())
        if ending:
            os.killpg(process.pid, ending)
        # The supervisor holds this pipe until it is done.
        errors = process.stderr.read()
    assert ("KeyboardInterrupt" in errors) == (ending == signal.SIGINT)
    assert snapshot(work) == before and not alive(int(pid.read_text()))
    assert not list(work.parent.glob("state/samebits/*"))


def test_the_next_command_recovers_from_a_crash_of_everything_and_keeps_later_edits(work):

    before, ready = snapshot(work), work.parent / "folder/ready"
    with caller("journal", f"echo run > ckpt; echo run > results.csv; mv data moved; : > {ready}; sleep 99") as process:
        wait_until(ready.exists)
        time.sleep(0.1)
        everything = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for each in everything:
                each.send_signal(number)
    assert (work / "ckpt").read_text() == "run\n"
    time.sleep(0.2)
    (work / "results.csv").write_text("the user's")
    done = subprocess.run([sys.executable, "-m", "samebits", "diff", "a", "b"], capture_output=True, text=True)
    assert (work / "results.csv").read_text() == "the user's"
    assert snapshot(work) | {"work/results.csv": None} == before | {"work/results.csv": None}
    assert "results.csv was not restored: it has been changed since" in done.stderr
    (kept,) = work.parent.glob("state/samebits/*")
    assert Path(f"{kept}/before{work}/results.csv").read_text() == "results.csv"
    assert Path(f"{kept}/after{work}/ckpt").read_text() == "run\n"


def test_two_commands_that_change_one_file_leave_the_users(work):
    before, folder = snapshot(work), work.parent / "folder"

    def script(name):
        return f"echo {name} > {work}/ckpt; : > {folder}/{name}; until [ -e {folder}/end-{name} ]; do sleep .01; done"

    with caller("journal", script("a")) as first:
        wait_until((folder / "a").exists)
        with caller("journal", script("b"), cwd=work / "data") as second:
            wait_until((folder / "b").exists)
            for name, process in (("a", first), ("b", second)):
                (folder / f"end-{name}").touch()
                assert process.wait() == 0
    assert snapshot(work) == before


# Each runs in a user namespace of its own. Dropping the capabilities leaves what a user or a container has.
DROP = "setpriv --bounding-set=-sys_admin --inh-caps=-all"
SETUPS = {
    "user namespace": ("overlay", f"exec {DROP}"),
    "namespaces refused": ("journal", f"echo 0 > /proc/sys/user/max_user_namespaces && exec {DROP}"),
    "mounts in the working folder": (
        "overlay",
        f"mount --bind data data && mount --bind ../outside.txt results.csv && exec {DROP}",
    ),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_as_in_a_container(work, setup):
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this system refuses user namespaces")
    way, commands = SETUPS[setup]
    before, script = snapshot(work), "echo new > results.csv && rm ckpt data/a && echo new > data/b"
    inner = shlex.join([sys.executable, "-c", CALLER, str(work.parent / "folder"), script])
    output = subprocess.check_output([*unshare, "sh", "-c", f"{commands} {inner}"], text=True)
    assert output.split() == [way, "0", "ckpt", "data/a", "data/b", "results.csv"] and snapshot(work) == before


def test_a_file_that_cannot_be_saved_is_not_changed(work):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    (work / "ckpt").write_bytes(b"x" * 20_000)
    before, command = snapshot(work), [*python(CALLER), work.parent / "folder", "rm mode; echo new > ckpt"]
    environ = os.environ | {"SAMEBITS_SANDBOX": "journal"}
    done = subprocess.run(command, env=environ, preexec_fn=small_disk, capture_output=True, text=True)
    assert f"ended before it changed {work}/ckpt, which can't be saved" in done.stderr and snapshot(work) == before


@pytest.mark.parametrize("sandbox", WAYS[1:2], indirect=True)
def test_a_run_cannot_remove_its_journal(sandbox, work):
    before = snapshot(work)
    assert run(sandbox, "echo new > ckpt; rm -rf ../state; mv ../state ../gone; true")[0] == {"ckpt": b"new\n"}
    assert snapshot(work) == before


@pytest.mark.parametrize("sandbox", WAYS[:2], indirect=True)
def test_a_script_may_use_a_sandbox_itself(sandbox, work):
    before, inner = snapshot(work), shlex.join([*python(CALLER), "../folder", "echo inner > results.csv"])
    written, output, _ = run(sandbox, f"echo outer > ckpt; env -u SAMEBITS_SANDBOX {inner}")
    assert written["ckpt"] == b"outer\n" and output.split()[1] == "0" and snapshot(work) == before
