"""Across batches, a token's experts give it the same bits in any company."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import samebits
from samebits.mode.compat.huggingface import hooks
from samebits.tools.bench.models import language_model
from tests.harness import DEVICES, assert_same_bits, counting, overridden

each_device = pytest.mark.parametrize("device", DEVICES)


@each_device
@pytest.mark.parametrize(
    "shapes", [((32, 16), (3, 16, 8)), ((3, 8, 16), (16, 32)), ((8, 32), (32, 16)), ((3, 8, 16), (3, 16, 8))]
)
def test_each_form_of_grouped_mm_means_what_pytorchs_does(shapes, device):
    torch.manual_seed(0)
    a, b = (torch.randn(shape, device=device) for shape in shapes)
    offsets = torch.tensor([8, 8, 32], dtype=torch.int32, device=device) if 2 in (a.dim(), b.dim()) else None
    with samebits.reproducible(across="batches"), counting() as ran:
        ours = F.grouped_mm(a, b, offs=offsets)
    assert ran["grouped_mm"]
    torch.testing.assert_close(ours, F.grouped_mm(a, b, offs=offsets))


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("implementation", [None, "eager", "batched_mm", "grouped_mm"])
def test_qwen3_moe_keeps_a_token(implementation, dtype, device):
    pytest.importorskip("transformers")
    torch.manual_seed(0)
    options = {"experts_implementation": implementation} if implementation else {}
    block = language_model("qwen3_moe", torch.device(device), True, dtype, **options).model.layers[0].mlp
    x = torch.randn(3, 200, 64, device=device, dtype=dtype)
    with torch.no_grad():
        stock = block(x)
    with samebits.reproducible(across="batches"):
        whole = block(x).detach()
        with torch.no_grad():
            for part in ((slice(1), slice(1)), (slice(2, 3), slice(7, 12)), (slice(3), slice(199, 200))):
                assert_same_bits(block(x[part]), whole[part])
    # A near tie may send a token to another expert.
    assert ((whole - stock).norm(dim=-1) / stock.norm(dim=-1)).median() < 8 * torch.finfo(dtype).eps


def test_transformers_does_not_turn_to_bmm_for_few_tokens():
    def batched(experts, hidden_states):
        return "batched_mm"

    class Interface(dict):
        register = dict.__setitem__

    newer, tokens = SimpleNamespace(get_best_experts_implementation=batched), torch.ones(1, 4)
    older = Interface(batched_mm=batched, grouped_mm=lambda *_: "grouped_mm")
    hooks._keep_experts_one_way(newer, Interface())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hooks, "is_stock", lambda function: True)
        hooks._keep_experts_one_way(SimpleNamespace(), older)
    for across, expected in (("runs", "batched_mm"), ("batches", "grouped_mm")):
        with overridden(across=across):
            assert newer.get_best_experts_implementation(None, tokens) == older["batched_mm"](None, tokens) == expected
