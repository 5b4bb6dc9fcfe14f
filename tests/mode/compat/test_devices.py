"""Devices that we can't vouch for. PyTorch's lazy device is one that runs anywhere."""

import json
import subprocess
import sys

import torch

from samebits.formats import report
from samebits.mode.compat import devices

SCRIPT = """
import json, sys, warnings, torch, torch._lazy.ts_backend, samebits
from samebits.tools.doctor import hardware

def outcome(call):
    try:
        return call().cpu().tolist()
    except samebits.SamebitsError as error:
        return str(error)

found = {}
with samebits.reproducible():
    torch._lazy.ts_backend.init()
    found["made"] = outcome(lambda: torch.ones(2, device="lazy"))
    found["moved"] = outcome(lambda: torch.ones(2).to("lazy"))
    found["cpu"] = outcome(lambda: torch.ones(2).sum())
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("toy")
    make = lambda size, **_: torch._C._acc.create_empty_tensor(size, torch.float32)
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", make, "PrivateUse1")
    found["plugin"] = outcome(lambda: torch.empty(2, device="toy"))
assert torch.empty(2, device="toy").shape == (2,)
x = torch.ones(2, 2).to("lazy")
found["outside"] = outcome(lambda: (x @ x).sum())
with samebits.reproducible():
    found["fetched"] = outcome(lambda: x)
    found["earlier"] = outcome(lambda: x @ x)
with warnings.catch_warnings(record=True) as shown, samebits.reproducible(warn_only=True, run_dir=sys.argv[1]):
    found["allowed"] = outcome(lambda: (x @ torch.ones(2, 2).to("lazy")).sum())
found["shown"] = [str(warning.message) for warning in shown]
found["doctor"] = [finding.name for finding in hardware.findings()]
print(json.dumps(found))
"""


def test_the_strict_mode_refuses_another_device_and_names_the_way_on(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    for name in ("made", "moved", "earlier"):
        assert found[name].startswith("The lazy device does not") and "warn_only=True" in found[name]
    assert (found["cpu"], found["outside"], found["allowed"], found["fetched"]) == (2, 8, 8, [[1, 1], [1, 1]])
    assert [text.startswith("The lazy device") for text in found["shown"]] == [True]
    assert report.read(tmp_path)["nondeterministic_ops"] == ["The lazy device"]
    assert found["plugin"].startswith("The toy device") and {"lazy", "toy"} <= set(found["doctor"])


def test_every_backend_of_this_release_is_served_or_refused():
    keys = {name.removeprefix("Autograd") for name in torch.DispatchKey.__members__ if name.startswith("Autograd")}
    others = keys - {"", "Other", "Functionality", "NestedTensor", "CPU", "CUDA", "HIP", "Meta"}
    # No device type leads to these two.
    assert others - {"PrivateUse2", "PrivateUse3"} <= set(devices._KEYS) and {"MPS", "XPU"} <= others
