from dataclasses import fields, replace

import pytest

from samebits import SamebitsError, catalog
from samebits.catalog import Cost, text
from samebits.catalog.lookup import entry_for
from tests.catalog.regenerate import PAGE


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("scatter_add", ["scatter_add"]),
        ("Tensor.scatter_add_()", ["scatter_add"]),
        ("aten.scatter_add_.default", ["scatter_add"]),
        ("torch.ops.aten.scatter_reduce.two", ["scatter_reduce"]),
        ("aten::_index_put_impl_", ["index_put"]),
        ("F.interpolate", ["interpolate_backward", "window_backward"]),
        ("torch.nn.functional.grid_sample", ["grid_sample_backward"]),
        ("nn.AdaptiveAvgPool2d", ["adaptive_avg_pool_backward"]),
        ("nn.CTCLoss", ["ctc_loss_backward"]),
        ("torchvision.ops.roi_align", ["roi_align_backward"]),
        ("torchvision::_roi_align_backward", ["roi_align_backward"]),
        ("torch.mv", ["sparse_mm", "matmul"]),
        ("torch.sparse.mm", ["sparse_mm", "sparse_sparse_mm"]),
        ("gather", ["gather", "scatter_add"]),
        ("torch.distributed.gather", ["rank_indexed_collective"]),
        ("flex_attention", ["flex_attention_captured_backward"]),
    ],
)
def test_find(name, found):
    assert [entry.name for entry in catalog.find(name)] == found


def test_every_name_finds_its_entry():
    for entry in catalog.entries():
        assert catalog.find(entry.name)[0] is entry
        assert all(entry in catalog.find(name) for name in (*entry.functions, *entry.reached_as))


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("F.interpolat", "Did you mean F.interpolate"),
        ("unpool", "Did you mean max_unpool"),
        ("torch.sparse.softmax", "no entry for 'torch.sparse.softmax', which doesn't mean that it repeats"),
        ("", "no entry for ''"),
    ],
)
def test_an_unknown_name_is_an_error(name, hint):
    with pytest.raises(LookupError, match=hint) as caught:
        catalog.find(name)
    assert isinstance(caught.value, SamebitsError)


def test_a_name_must_be_text():
    with pytest.raises(TypeError, match="give it as text"):
        catalog.find(len)


@pytest.mark.parametrize(
    ("op", "sparse", "name", "remedy"),
    [
        ("aten.scatter_add_.default", False, "scatter_add", "samebits has a kernel"),
        ("aten.mv.default", True, "sparse_mm", "samebits has a kernel"),
        ("aten.convolution_backward.default", False, "convolution", "PyTorch's deterministic path"),
        ("aten._cudnn_attention_backward.default", False, "cudnn_attention_backward", "another backend"),
    ],
)
def test_a_trace_gets_the_reason_and_the_remedy(op, sparse, name, remedy):
    found = entry_for(op, sparse)
    assert (found["name"], found["why"]) == (name, catalog.find(name)[0].why)
    assert remedy in found["remedy"]


@pytest.mark.parametrize("op", ["aten.mv.default", "aten.sort.stable", "aten.gather.default", "triton.add_up"])
def test_an_op_that_repeats_is_not_blamed(op):
    assert entry_for(op, False) is None


@pytest.mark.parametrize(
    ("ratios", "shown"),
    [
        ([], "not measured"),
        ([None], "not measured"),
        ([0.5], "0.50x"),
        ([2, 0.5], "0.50x to 2.00x"),
        ([0.5, None], "0.50x, in part"),
    ],
)
def test_a_cost_says_what_was_not_measured(ratios, shown):
    costs = tuple(Cost(workload="a", ratio=ratio) for ratio in ratios)
    assert text.cost_range(replace(catalog.find("index_add")[0], costs=costs)) == shown


def test_the_manual_names_every_field_and_its_example_runs(capsys):
    manual = PAGE.read_text()
    assert all(f"`{field.name}`" in manual for kind in (catalog.Entry, Cost) for field in fields(kind))
    exec(manual.split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out == "sparse_mm varies repeats samebits\nmatmul repeats repeats pytorch\n"
