"""Across batches, gives transformers' recurrent layers one computation for prefill and for decoding, or refuses them.

Their chunked form and their single step round differently, however invariant each op is.
"""

import functools
import inspect
import pkgutil
import re
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits._patching import Function, Patcher
from samebits._patching.imports import after_import
from samebits.mode.compat.huggingface import replacements
from samebits.mode.compat.huggingface.hooks import computes_as_we_do, is_stock, takes_what_it_takes
from samebits.ops._core.refusing import refuse
from samebits.runtime import level, transforms
from samebits.runtime.level import Level

_patch = Patcher("mode", "make recurrent layers decode as they prefill, across batches")
_LAYERS = re.compile(r"(amba2?Mixer|H1Mixer|MambaLayer|DeltaNet|DeltaAttention|LightningAttention|xLSTMBackend)$")
_SCANS = {"mamba_selective_scan", "mamba2_chunk_scan", "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"}


def _holds(state: Tensor | None) -> bool:
    """A cache in a half type would round the state after every call."""
    return state is None or state.dtype in (torch.float32, torch.float64)


def _convolution_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Any:
    joined = torch.cat([conv_state, hidden_states], -1).to(hidden_states.dtype)
    if (out := replacements.convolution(joined, weight, bias, activation)) is NotImplemented:
        return out
    conv_state.copy_(joined[..., -conv_state.size(-1) :])
    return out[..., -hidden_states.size(-1) :]


@functools.wraps(replacements.delta_rule)
def _delta_rule(*args: Any, **options: Any) -> Any:
    state = args[6] if len(args) > 6 else options.get("initial_state")
    return replacements.delta_rule(*args, **options) if _holds(state) else NotImplemented


def _delta_step(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, **options: Any,
) -> Any:  # fmt: skip
    return _delta_rule(
        query, key, value, g, beta, 1, initial_state, output_final_state, use_qk_l2norm_in_kernel, **options
    )


@functools.wraps(replacements.scan)
def _scan(*args: Any, **options: Any) -> Any:
    state = args[8] if len(args) > 8 else options.get("initial_states")
    return replacements.scan(*args, **options) if _holds(state) else NotImplemented


def _scan_step(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None,
    *, time_step_limit: tuple[float, float] | None = None, **_: Any,
) -> Any:  # fmt: skip
    """Each head's step, rate, skip and bias arrive expanded over its width."""
    expanded = (each is None or each.stride(-1) == 0 or each.size(-1) == 1 for each in (dt, A, D, dt_bias))
    if z is not None or time_step_limit is None or not (_holds(state) and all(expanded)):
        return NotImplemented
    D, dt_bias = (None if each is None else each[:, 0] for each in (D, dt_bias))
    out, final = replacements.scan(
        hidden_states[:, None], dt[:, None, :, 0], A[:, 0, 0], B[:, None], C[:, None], 1, D, dt_bias, state,
        dt_softplus, time_step_limit, True,
    )  # fmt: skip
    state.copy_(final)
    return out[:, 0]


def _selective(
    state: Tensor | None, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    bias: Tensor | None, softplus: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba-1's output and final state, in plain torch. Time is the last dimension."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    wide, step = x.to(dtype), dt.to(dtype) if bias is None else dt.to(dtype) + bias.to(dtype)[:, None]
    step, rates, outputs = F.softplus(step) if softplus else step, A.to(dtype), []
    state = wide.new_zeros(x.size(0), *A.shape) if state is None else state.clone()
    by_token = (each.to(dtype).unsqueeze(dim).unbind(-1) for each, dim in ((step, 2), (step * wide, 2), (B, 1), (C, 1)))
    for length, written, keys, queries in zip(*by_token, strict=True):
        state = (length * rates).exp() * state + written * keys
        outputs.append((state * queries).sum(-1))
    out = torch.stack(outputs, -1)
    out = out if D is None else out + wide * D.to(dtype)[:, None]
    return (out if z is None else out * F.silu(z.to(dtype))).to(x.dtype), state


def _selective_scan(
    hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    return_last_state: bool = False, use_mambapy: bool = False, use_associative_scan: bool = False, **_: Any,
) -> Any:  # fmt: skip
    out, state = _selective(None, hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus)
    return (out, state) if return_last_state else out


def _selective_step(
    state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None, **_: Any,
) -> Any:  # fmt: skip
    if not _holds(state):
        return NotImplemented
    x, dt, B, C = (each.unsqueeze(-1) for each in (hidden_states, dt, B, C))
    out, final = _selective(state, x, dt, A, B, C, D, None if z is None else z.unsqueeze(-1), dt_bias, dt_softplus)
    state.copy_(final)
    return out.squeeze(-1)


def _by_tokens(step: Function) -> tuple[Function, Function]:
    """Kimi's rule, for prefill and for decoding, from its plain-torch loop over the tokens."""

    def decode(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None,
        output_final_state: bool, use_qk_l2norm_in_kernel: bool = False, *, cu_seqlens: Tensor | None = None, **_: Any,
    ) -> Any:  # fmt: skip
        if cu_seqlens is not None or not _holds(initial_state):
            return NotImplemented
        return step(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel)

    def prefill(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
        initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
        **options: Any,
    ) -> Any:  # fmt: skip
        return decode(query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **options)

    return prefill, decode


_REPLACEMENTS: dict[str, Function] = {
    "causal_conv1d_fn": replacements.convolution,
    "causal_conv1d_update": _convolution_step,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_step,
    "mamba2_chunk_scan": _scan,
    "mamba2_selective_state_update": _scan_step,
    "mamba_selective_scan": _selective_scan,
    "mamba_selective_state_update": _selective_step,
}
_FUSED_LAYERS = ("mamba_inner_fn", "mamba2_split_conv1d_scan_combined")


@functools.cache
def install() -> None:
    """Every model has its own copy of these functions, so each is looked at as it is imported."""
    _patch.when_imported("transformers.models", _watch)


def _watch(models: Any) -> None:
    for model in pkgutil.iter_modules(models.__path__):
        after_import(f"transformers.models.{model.name}.modeling_{model.name}", _hook)


def _hook(module: Any) -> None:
    found, ours = vars(module), dict(_REPLACEMENTS)
    if (step := found.get("recurrent_kimi_delta_attention")) is not None:
        ours["chunk_kimi_delta_attention"], ours["recurrent_kimi_delta_attention"] = _by_tokens(_plain_torch(step))
    for name in ours.keys() & found.keys():
        _put(module, name, _replaced(module, name, ours[name]))
    # Given None, a model goes on to the convolution and the scan.
    for name in found.keys() & _FUSED_LAYERS:
        _put(module, name, lambda *_, **__: None)
    # Other layers, and those of older releases, hold their functions themselves or have them written out.
    served = _SCANS & ours.keys() & found.keys() and "use_kernel_func_from_hub_with_fallback" in found
    for name in [name for name, kind in found.items() if _LAYERS.search(name) and isinstance(kind, type)]:
        if not served:
            _put(module, f"{name}.forward", functools.partial(_refused, f"transformers' {name}"))
        elif "mamba2_chunk_scan" in found:
            _put(module, f"{name}.forward", _with_limit)
        elif "mamba_selective_scan" in found:
            _put(module, f"{name}.forward", _from_the_start)
    if "RecurrentGemmaRecurrentBlock" in found:
        _put(module, "RecurrentGemmaRecurrentBlock.forward", _in_one_pass)


def _put(module: Any, name: str, serve: Function) -> None:
    """From this level on, `serve(their function, ...)` answers its calls."""
    theirs: Any = functools.reduce(getattr, name.split("."), module)
    if isinstance(theirs, torch.nn.Module):
        # The `kernels` package makes a module of each function.
        name, theirs = f"{name}.forward", theirs.forward

    @functools.wraps(theirs)
    def hook(*args: Any, **options: Any) -> Any:
        return serve(theirs, *args, **options) if level.current >= Level.BATCHES else theirs(*args, **options)

    _patch.set(module, name, hook)


def _plain_torch(function: Any) -> Any:
    """Without the wrapper that would prefer a kernel package."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function.forward)
    return inspect.unwrap(function)


def _replaced(module: Any, name: str, ours: Function) -> Function:
    given = getattr(module, name)
    plain, applies = _plain_torch(given), computes_as_we_do(module)
    stock = isinstance(given, torch.nn.Module) or is_stock(given) or is_stock(given, "samebits")
    known = stock and is_stock(plain) and takes_what_it_takes(ours, plain)

    def serve(theirs: Function, *args: Any, **options: Any) -> Any:
        tensors = [each for each in (*args, *options.values()) if isinstance(each, Tensor)]
        if known and applies(options) and replacements.are_plain(*tensors) and not transforms.transformed():
            if (result := ours(*args, **options)) is not NotImplemented:
                return result
            if name.startswith("causal_conv1d") and options.get("seq_idx") is None:
                return plain(*args, **options)  # Both of these end in `F.conv1d`.
        return _refused(f"transformers' {name}, with these arguments,", theirs, *args, **options)

    return serve


def _refused(name: str, theirs: Function, /, *args: Any, **options: Any) -> Any:
    refuse(name)
    return theirs(*args, **options)


def _with_limit(theirs: Function, layer: Any, *args: Any, **options: Any) -> Any:
    """transformers clamps Mamba-2's time step in prefill, and doesn't tell the single step of the limit."""
    return theirs(layer, *args, **options, time_step_limit=getattr(layer, "time_step_limit", None))


def _from_the_start(theirs: Function, layer: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    """Mamba-1's scan takes no initial state, so transformers forgets the cache's if several tokens follow it."""
    cache = next((each for each in (*args, *options.values()) if isinstance(each, _cache_type())), None)
    if cache is not None and (length := hidden_states.size(1)) > 1:
        if hasattr(cache, "get_recurrent_state"):
            # It takes single steps for the tokens whose states it keeps.
            resumes = cache.get_recurrent_state(layer.layer_idx, state_idx=0) is not None
            resumes = resumes and length > cache.get_recurrent_states_to_keep(layer.layer_idx)
        else:
            resumes = cache.has_previous_state(layer.layer_idx)
        if resumes:
            refuse("Mamba's prefill", "from a cache")
    return theirs(layer, hidden_states, *args, **options)


def _in_one_pass(theirs: Function, /, *args: Any, **options: Any) -> Any:
    """RecurrentGemma's convolution is a sum in a single step, and forgets the cache in a longer call."""
    given = inspect.signature(theirs).bind(*args, **options).arguments
    places = given["position_ids"]
    if given.get("use_cache", True) and (places.size(1) == 1 or places.min() > 0):
        refuse("RecurrentGemma's recurrent block", "from a cache", remedy="Pass use_cache=False.")
    return theirs(*args, **options)


def _cache_type() -> Any:
    return sys.modules["transformers.cache_utils"].Cache
