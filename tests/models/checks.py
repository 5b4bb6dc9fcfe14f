"""Holds whole models to the promise of `across="batches"`.

A check takes a model and gives, for each way of computing a row, pairs of results that must have the same bits.
"""

import copy
import inspect
from contextlib import contextmanager, nullcontext

import torch

import samebits
from samebits.runtime import usage
from samebits.tools.probe.survey.rows import threads
from tests.harness import same_bytes


def texts(lengths, vocabulary, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, vocabulary, (length,), generator=generator).to(device) for length in lengths]


def padded(rows, side, extra=0):
    """As a tokenizer gives them, with the positions that `generate` would add."""
    width = max(map(len, rows)) + extra
    tokens, mask = (rows[0].new_zeros(len(rows), width) for _ in range(2))
    for at, row in enumerate(rows):
        place = slice(width - len(row), None) if side == "left" else slice(len(row))
        tokens[at, place], mask[at, place] = row, 1
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


def unpadded(results, mask):
    return [result[real.bool()] for result, real in zip(results, mask, strict=True)]


def _settings(device):
    """What must change no bit of any model's result."""
    return {"with gradients": torch.enable_grad, "inference mode": torch.inference_mode} | (
        {"3 threads": lambda: threads(3)} if device.type == "cpu" else {}
    )


def in_chunks(model, batch, sizes):
    """The logits of a padded batch, from one call for each chunk of its tokens."""
    cache, start, logits = None, 0, []
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for size in sizes:
        part = {name: x[:, 0 if name == "attention_mask" else start : start + size] for name, x in batch.items()}
        output = model(**part, **{keyword: cache}, use_cache=True)
        cache, start = next(x for x in output.values() if not torch.is_tensor(x)), start + size
        logits.append(output.logits)
    return torch.cat(logits, 1)


@torch.no_grad()
def language_model(model, rows, decoded=3):
    alone = [model(row[None]).logits[0] for row in rows]
    left, right = padded(rows, "left"), padded(rows[::-1], "right", extra=3)
    width, mask = left["input_ids"].shape[1], left["attention_mask"]
    yield "left padding", unpadded(model(**left).logits, mask), alone
    yield "right padding", unpadded(model(**right).logits, right["attention_mask"])[::-1], alone
    yield "no padding", list(model(rows[0].expand(5, -1)).logits), alone[:1] * 5
    positions = torch.cat([torch.arange(len(row), device=row.device) for row in rows])
    packed = model(torch.cat(rows)[None], position_ids=positions[None], use_cache=False).logits[0]
    yield "packed", packed.split([len(row) for row in rows]), alone
    yield "decoded", unpadded(in_chunks(model, left, [width - decoded, *[1] * decoded]), mask), alone
    yield "prefilled in chunks", unpadded(in_chunks(model, left, [5, width - 12, 7]), mask), alone
    for name, setting in _settings(rows[0].device).items():
        with setting():
            logits = model(rows[0][None]).logits.detach()
        yield name, list(logits), alone[:1]


@torch.no_grad()
def encoder(model, rows):
    alone = [model(row[None]).last_hidden_state[0] for row in rows]
    for name, batch in {"padding": padded(rows, "right"), "more padding": padded(rows, "right", extra=40)}.items():
        states = model(batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state
        yield name, unpadded(states, batch["attention_mask"]), alone
    for name, setting in _settings(rows[0].device).items():
        with setting():
            states = model(rows[0][None]).last_hidden_state.detach()
        yield name, list(states), alone[:1]


@torch.no_grad()
def by_rows(function, batch):
    whole = list(function(batch))
    for size in (1, 2, 3):
        yield f"batches of {size}", [row for part in batch.split(size) for row in function(part)], whole
    yield "reversed", list(function(batch.flip(0)))[::-1], whole
    for name, setting in _settings(batch.device).items():
        with setting():
            results = function(batch[:2]).detach()
        yield name, list(results), whole[:2]


def differing(check):
    """The names of the ways that changed a bit."""
    return [
        name for name, ours, theirs in check if not all(same_bytes(a, b) for a, b in zip(ours, theirs, strict=True))
    ]


@contextmanager
def level(*ops):
    """Also requires that each of these ops of ours ran."""
    before = usage.ran()
    with samebits.reproducible(0, across="batches"):
        yield
    assert set(ops) <= set(usage.ran() - before), sorted(usage.ran() - before)


def assert_invariant(check, *ops):
    """With PyTorch's default as the control, which is run up to its first difference."""
    assert any(differing([way]) for way in check()), "the control"
    with level(*ops):
        assert not (ways := differing(check())), ways


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


@torch.no_grad()
def assert_accurate(model, call, slack=1.5):
    """Against float64, the level is about as close as PyTorch's default. `call` takes the model."""
    exact, errors = call(copy.deepcopy(model).double()), []
    for context in (nullcontext, level):
        with context():
            errors.append(error(call(model), exact))
    assert 0 < errors[1] <= slack * errors[0], errors
