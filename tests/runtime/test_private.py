"""A release of torch that lacks a private name gives an error or a warning that names it, or a safe fallback."""

import ast
import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import samebits
from samebits._patching.imports import after_import
from samebits.errors import UnsupportedError
from samebits.formats import report
from samebits.mode.compat import patches
from samebits.runtime import autotuners, casting, dispatch, flags, foreach, inductor, operators, private, recomputation

TABLES = (private.ALWAYS, private.RECORDING, private.LOADERS, private.SCRIPTS, private.RANKS, private.DDP, private.FSDP)
TABLES += (private.COMPILED_CODE, private.PASSES, private.UNFUSED, private.CAPTURED, private.MAPPED, operators.NAMES)
TABLES += (
    casting.NAMES,
    foreach.NAMES,
    private.SNAPSHOTS,
)
# Each is looked for where it is used.
OPTIONAL = (
    *("torch._C._cuda_getDevice", "torch._C._cuda_getCurrentRawStream", "torch._C._cudnn"),
    *("torch._C._dynamo.guards._empty_strided_cuda", "torch.cuda._get_nvml_device_index"),
    *("torch.cuda._lazy_seed_tracker", "torch.cuda._queued_calls"),
)
# Only torch 2.11 is asked for it.
OF_ONE_RELEASE = ("torch._C._cuda_clearCublasWorkspaces",)


def names_in(table):
    return [(module, name) for module, listed in table.items() for name in listed.split()]


def owner_of(module, path):
    owner = import_module(module)
    for name in path.split(".")[:-1]:
        owner = getattr(owner, name)
    return owner


def removable(table):
    """Not the members of a C type, nor those that only instances have."""
    found = []
    for module, path in names_in(table):
        owner = owner_of(module, path)
        if path.split(".")[-1] in vars(owner) and not (isinstance(owner, type) and owner.__flags__ & 1 << 8):
            found.append((module, path))
    return found


@pytest.fixture(scope="module")
def outcomes():
    asked = json.dumps([removable(private.ALWAYS), [("torch._C", "_current_autograd_node")], OPTIONAL])
    script = Path(__file__).with_name("without.py")
    done = subprocess.run([sys.executable, script, asked], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def private_names_used(tree):
    """Such as `torch._C._nn.pad` and `from torch._x import y`."""
    roots = {"torch": "torch", "_C": "torch._C", "dist": "torch.distributed"}
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and node not in inner:
            root, _, rest = ast.unparse(node).partition(".")
            if root in roots and "(" not in rest:
                yield f"{roots[root]}.{rest}"


def test_every_private_name_in_the_source_is_listed_or_has_a_fallback():
    listed = {f"{module}.{one}" for table in TABLES for module, name in names_in(table) for one in name.split("|")}
    listed |= {*OPTIONAL, *OF_ONE_RELEASE, *(f"torch.ops.aten.{op}" for op in private.OPS)}
    source = Path(samebits.__file__).parent
    texts = (file.read_text(encoding="utf-8") for file in source.rglob("*.py") if source / "bench" not in file.parents)
    used = {
        name
        for text in texts
        if re.search(r"(torch|dist)[.\w]*(\.| import .*)_|_C\.", text)
        for name in private_names_used(ast.parse(text))
        if any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
    }
    assert {"torch._C._is_alias_of", "torch._prims_common.suggest_memory_format"} <= used

    def covered(name):
        return any(f"{name}.".startswith(f"{known}.") or known.startswith(f"{name}.") for known in listed)

    assert sorted(name for name in used if not covered(name)) == [], "add these to runtime/private.py"


def test_this_release_has_them_all():
    with samebits.reproducible():
        assert not any(private.missing(table) for table in (*TABLES, recomputation.NAMES, patches._compiler_needs))
    assert patches.gaps == []


@pytest.mark.thorough
def test_the_mode_names_what_it_lacks_each_time_it_is_entered(outcomes):
    names = [f"{module}.{path}" for module, path in removable(private.ALWAYS)]
    assert len(names) > 50 and outcomes["nothing"] == "recorded"
    for name, said in [*((name, outcomes[name]) for name in names), ("torch.ops.aten._logcumsumexp", outcomes["op"])]:
        assert said.startswith("UnsupportedError") and name in said and private.REMEDY in said, (name, said)


@pytest.mark.thorough
def test_a_name_that_only_recording_needs_stops_only_that(outcomes):
    assert outcomes["torch._C._current_autograd_node"].startswith("UnsupportedError: Recording needs torch._C._current")


def test_fallbacks_serve_with_no_warning(outcomes):
    assert outcomes["optional"] == "[4.0, 3.0] 1 ''"
    assert outcomes["variable"] == "(True, False)"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("checkpoint class", ("_CheckpointFrame", "wrong gradients")),
        ("checkpoint field", ("_CheckpointFrame.recompute_fn", "wrong gradients")),
        ("compiler", ("torch._inductor.elsewhere", "may not repeat")),
        ("triton", ("Autotuner._bench", "chosen by timing")),
    ],
)
def test_a_patch_with_no_place_is_shown_and_reported(outcomes, case, words):
    if case == "triton":
        pytest.importorskip("triton")
    assert all(word in outcomes[case] for word in words), outcomes[case]


@pytest.fixture
def compiling(monkeypatch):
    """Runs `torch.compile` as far as Inductor's first step, and says whether it got there."""
    from torch._inductor import compile_fx

    def stop():
        raise LookupError("reached Inductor")

    def run():
        torch.compiler.reset()
        with pytest.raises(Exception, match=r"reached Inductor|UnsupportedError") as raised:
            torch.compile(lambda x: x.sin())(torch.ones(2))
        return str(raised.value)

    with samebits.reproducible():
        assert hasattr(compile_fx.compile_fx, "__wrapped__")
    monkeypatch.setattr(patches, "_compiler_checks", checks := [*patches._compiler_checks, stop])
    yield SimpleNamespace(run=run, checks=checks)
    torch.compiler.reset()


PATCHED = [inductor.FLEX, inductor.CACHES, inductor.GUARDS, autotuners.INDUCTOR_CODE, autotuners.INDUCTOR_RUNTIME]
PATCHED += [inductor.SCANS] * inductor.splits_scans() + [("torch.utils._config_module", "_UNSET_SENTINEL")]


@pytest.mark.parametrize(("module", "names"), PATCHED, ids=[module for module, _ in PATCHED])
def test_compiling_is_refused_under_the_mode_without_a_patch(compiling, monkeypatch, module, names):
    path = names.split()[0]
    with samebits.reproducible():
        assert "reached Inductor" in compiling.run()
    # The compiler itself still needs the name, so it goes from a copy of the module.
    found = SimpleNamespace(**vars(import_module(module)))
    delattr(found, path.split(".")[0])
    monkeypatch.setattr(private, "sys", SimpleNamespace(modules=sys.modules | {module: found}))
    with samebits.reproducible():
        assert f"samebits needs {module}.{path}" in compiling.run()
    assert "reached Inductor" in compiling.run()


def test_a_module_that_has_moved_is_listed_under_warn_only(compiling, monkeypatch, tmp_path):
    monkeypatch.setitem(patches._compiler_needs, "torch._inductor.moved", "name")
    with samebits.reproducible():
        assert "samebits needs torch._inductor.moved," in compiling.run()
    with samebits.reproducible(warn_only=True, run_dir=tmp_path), pytest.warns(samebits.SamebitsWarning):
        assert "reached Inductor" in compiling.run()
    assert report.read(tmp_path)["nondeterministic_ops"] == [f"torch.compile in torch {torch.__version__}"]


def test_the_mode_starts_without_inductors_setting_and_does_not_compile(compiling, monkeypatch):
    monkeypatch.setitem(flags.INDUCTOR_NAMES, flags.INDUCTOR, "renamed")
    monkeypatch.setitem(patches._compiler_needs, flags.INDUCTOR, "renamed")
    with samebits.reproducible():
        assert "samebits needs torch._inductor.config.renamed" in compiling.run()


def test_compiled_code_is_not_left_out_of_a_trace(compiling, monkeypatch, tmp_path):
    from torch._inductor.output_code import CompiledFxGraph

    from samebits.tools.record.watch import kernels

    compiling.checks.insert(0, kernels._refuse_unseen_graphs)
    with samebits.record(tmp_path):
        assert "reached Inductor" in compiling.run()
        monkeypatch.delattr(sys.modules[CompiledFxGraph.__module__], "CompiledFxGraph")
        assert "Recording compiled code needs" in compiling.run()
    assert "reached Inductor" in compiling.run()


@pytest.fixture
def library(tmp_path, monkeypatch):
    name = f"library_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text("class Kept:\n    def __init__(self):\n        self.field = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


def test_a_module_with_no_place_for_a_patch_still_imports(library):
    patched = []
    for names in ("Kept.field", "Kept.gone", "Gone.field", "Gone|Kept"):
        patches.patch("a test", library, names, lambda *_, names=names: patched.append(names))
    import_module(library)
    assert patched == ["Kept.field", "Gone|Kept"]


def test_a_second_import_does_not_slip_past_a_patch_that_failed(library):
    tries = []

    def patch(module):
        tries.append(module)
        module.patched = 1 / (len(tries) - 1)

    after_import(library, patch)
    with pytest.raises(ZeroDivisionError):
        import_module(library)
    assert import_module(library).patched == 1


def test_replacing_an_op_that_has_gone_names_it():
    with pytest.raises(UnsupportedError, match="needs the op aten::_gone, which torch"):
        dispatch.override("_gone", "CPU", lambda kernel: kernel)


def test_ranks_are_not_left_to_pytorch_in_silence(monkeypatch):
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    from samebits.distributed import launched, layout, models, overrides

    monkeypatch.setattr(_fsdp_param_group, "FSDPParamGroup", type("WithNoSuchField", (), {}))
    with pytest.raises(UnsupportedError, match=r"FSDP2's gradients needs .*\._reduce_scatter_comm"):
        models._register_sharded(None)

    monkeypatch.delattr(torch.distributed.ProcessGroup, "allreduce_coalesced")
    layout.check_release.cache_clear()
    with pytest.raises(UnsupportedError, match=r"across ranks needs .*allreduce_coalesced"):
        samebits.distributed.register(torch.nn.Identity())
    monkeypatch.setattr(overrides, "_everywhere", False)
    monkeypatch.setattr(overrides, "_wrap_methods", overrides._wrap_methods.__wrapped__)
    with pytest.warns(samebits.SamebitsWarning, match=r"change with the topology.*allreduce_coalesced"):
        launched.install()
