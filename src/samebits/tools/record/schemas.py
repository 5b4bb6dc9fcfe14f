"""How each op is recorded, worked out once from its schema and from what schemas leave unsaid."""

from typing import Any

import torch

from samebits.formats.trace.model import COPIES
from samebits.runtime.watching import arguments_of

# An op's role. ENTERS is the one that turns Python's or NumPy's data into a tensor.
PLAIN, VIEW, ALLOCATES, ENTERS, COLLECTIVE, IGNORED = range(6)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALLOCATES = _names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_
    _empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized""")
_VIEWS = _names("_unsafe_view set_ unsafe_split unsafe_split_with_sizes unsafe_chunk")
_IGNORED = _names("""
    record_stream is_pinned is_same_size is_set_to is_coalesced sparse_dim dense_dim _nnz is_contiguous sym_size
    sym_stride sym_numel sym_storage_offset sym_is_contiguous size stride numel dim _has_compatible_shallow_copy_type
    barrier monitored_barrier_ _wrap_tensor_autograd _fused_sdp_choice""")
# These never read the values of their first argument.
_OVERWRITES = _names("""
    copy_ fill_ zero_ uniform_ normal_ bernoulli_ random_ exponential_ geometric_ cauchy_ log_normal_
    _foreach_copy_ _foreach_zero_""")
_READS_SHAPE = _names("""
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full wait_tensor""")
# These may pass unwritten bytes on without computing from them.
_MOVES = _names("""
    copy_ _foreach_copy_ clone _to_copy _pin_memory cat stack roll flip repeat constant_pad_nd where masked_fill
    masked_fill_ masked_scatter masked_scatter_ index_put index_put_ _index_put_impl_ index_copy index_copy_ index_fill
    index_fill_ scatter scatter_ put_ slice_scatter select_scatter fill_diagonal_ tril triu tril_ triu_""")
# These turn a time into noise, which is then no longer excused as a time.
_SCRAMBLES = _names("remainder fmod frac sin cos tan bitwise_and bitwise_xor")
_LIMITS = _names("clamp clamp_min clamp_max hardtanh nan_to_num")
# The outputs that hold results. The others are workspaces, or are left unwritten in some cases.
_RESULTS = {
    **dict.fromkeys(
        _names("""
        _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _flash_attention_forward _efficient_attention_forward _cudnn_attention_forward _embedding_bag
        _embedding_bag_forward_only _ctc_loss cudnn_batch_norm miopen_batch_norm native_batch_norm
        _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update
        log_sigmoid_forward nll_loss_forward nll_loss2d_forward rrelu_with_noise"""),
        1,
    ),
    **dict.fromkeys(_names("_cudnn_rnn miopen_rnn mkldnn_rnn_layer"), 3),
    **dict.fromkeys(_names("_cudnn_init_dropout_state _cudnn_rnn_flatten_weight"), 0),
}


class Schema:
    """Positions count over all of an op's arguments, the keyword-only ones too."""

    def __init__(self, op: Any) -> None:
        self.op = op
        arguments = arguments_of(op)
        self.name = str(op) if arguments is not None else f"higher_order.{op.name()}"
        space, short = self.name.split(".")[:2]
        arguments = arguments or []
        self.positions = {argument.name: at for at, argument in enumerate(arguments)}
        self.names = list(self.positions)
        self.written = {at for at, argument in enumerate(arguments) if argument.written}
        self.unread = {at for at, argument in enumerate(arguments) if argument.is_out}
        if short in _OVERWRITES or short in _READS_SHAPE:
            self.unread.add(0)
        if "batch_norm" in short and "backward" not in short:
            self.written |= {at for name, at in self.positions.items() if name in ("running_mean", "running_var")}
        if "rrelu" in short and "backward" not in short:
            # Its noise is left unwritten outside training.
            self.written -= {1}
            self.unread.add(1)
        plain = short.removeprefix("_foreach_").rstrip("_")
        self.adds, self.limits, self.copies = plain == "add", plain in _LIMITS, plain in COPIES
        self.moves = short in _MOVES
        self.scrambles = short.rstrip("_") in _SCRAMBLES
        self.results = _RESULTS.get(short)
        tags = getattr(op, "tags", ())
        self.random = torch.Tag.nondeterministic_seeded in tags
        # Attention and recurrent layers carry the tag even when their dropout is off.
        self.dropout = self.positions.get("dropout_p", self.positions.get("dropout"))
        # So does dropout in a model that is not training, which under inference mode arrives as one op.
        self.training = self.positions.get("train", self.positions.get("training"))
        if "dropout" in short:
            self.dropout = self.positions.get("p")
        self.role = PLAIN
        if space in ("profiler", "prim") or short in _IGNORED:
            self.role = IGNORED
        elif short in _ALLOCATES:
            self.role = ALLOCATES
        elif short == "lift_fresh":
            self.role = ENTERS
        elif short in _VIEWS or getattr(op, "is_view", False) or torch.Tag.inplace_view in tags:
            self.role = VIEW
        elif "c10d" in space and short != "wait_tensor":
            self.role = COLLECTIVE
            if space == "c10d":
                # Their schemas mark nothing as written.
                targets = {at for name, at in self.positions.items() if name.startswith("output")}
                self.written = set() if short == "send" else targets or {0}
                self.unread = {0} if short in ("recv_", "recv_any_source_") else targets


_schemas: dict[int, Schema] = {}


def schema_of(op: Any) -> Schema:
    # An op's own hash is computed in Python. The schema keeps the op, and so its id, alive.
    return _schemas.get(id(op)) or _schemas.setdefault(id(op), Schema(op))
