import pytest

import samebits

pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "kind"), [("Llama: eager attention", "rounding"), ("Llama: SiLU's backward 1% off", "real")]
)
def test_a_slice_of_the_cases(script, tmp_path, name, kind):
    sizes = script("sizes")
    case = (sizes.HARMLESS | sizes.BUGS)[name]
    size = samebits.diff(*sizes.traces((case[0], {"steps": 2}, case[2]), tmp_path, {})).size
    assert size.kind == kind and ("self_attn" if kind == "rounding" else case[3]) in size.module


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_no_bug_is_called_rounding_and_no_rewrite_real(script, monkeypatch):
    for package in ("timm", "torchvision", "torch_geometric"):
        pytest.importorskip(package)
    monkeypatch.setattr("sys.argv", ["sizes.py"])
    assert script("sizes").main() == 0
