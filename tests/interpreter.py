"""Takes needless work, and a fault, out of Triton's interpreter. What a kernel computes stays the same."""

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from samebits.ops._core.native import native
from samebits.ops._core.reference.elementary import multiply_add


@cache
def hurry():
    _patch_once_a_launch()
    _xor_whole_arrays()
    _describe_each_type_once()
    _check_each_pair_of_types_once()
    _call_builtins_directly()
    _widen_from_a_table()
    # It checks each integer sum for overflow, and drops the answer unless it is debugging.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=options.debug)


def _patch_once_a_launch():
    """It patches Triton's language anew for every call of a device function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(fn):
        if fn.__module__ not in patched:
            patched[fn.__module__] = patch(fn)
        return patched[fn.__module__]

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **options: patched.clear() or launch(*args, **options)


@cache
def keep_comparisons_boolean():
    """It gives a comparison its operands' type. Broadcast, that is a mask of integers, which Triton 3.9 refuses."""
    binary = interpreter.InterpreterBuilder.binary_op

    def typed(self, lhs, rhs, op):
        result = binary(self, lhs, rhs, op)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed


def fused_multiply_adds():
    """Its `tl.fma` rounds twice. In this context a float32 one rounds once, and `tl.dot` chains them, as on a GPU."""
    dot = interpreter.InterpreterBuilder.create_dot

    def fused(self, *operands):
        result = native(multiply_add, *(torch.tensor(x.data) for x in operands))
        return interpreter.TensorHandle(result.numpy(), operands[2].dtype.scalar)

    def chained(self, a, b, total, precision, *rest):
        if a.data.dtype != np.float32 or precision.name != "IEEE":
            return dot(self, a, b, total, precision, *rest)
        left, right, result = (torch.tensor(x.data) for x in (a, b, total))
        for x, y in zip(left.split(1, -1), right.split(1, -2), strict=True):
            result = native(multiply_add, x, y, result)
        return interpreter.TensorHandle(result.numpy(), total.dtype.scalar)

    return mock.patch.multiple(interpreter.InterpreterBuilder, create_fma=fused, create_dot=chained)


def _xor_whole_arrays():
    """`tl.sort` is made of these reductions, which it interprets an element at a time."""
    reduce = interpreter.ReduceOps.apply_impl

    def apply(self, inputs):
        if self.combine_fn is not tl.standard._xor_combine:
            return reduce(self, inputs)
        (x,) = inputs
        return self.to_tensor(np.bitwise_xor.reduce(x.handle.data, self.axis, keepdims=self.keep_dims), x.dtype)

    interpreter.ReduceOps.apply_impl = apply


def _describe_each_type_once():
    """Building each intermediate value's type and shape takes far longer than its arithmetic."""
    numpy_type, describe_block, describe_tensor = interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__
    numpy_types, blocks, tensors, siblings = {}, {}, {}, {}

    def to_numpy(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    def block(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in blocks:
            describe_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            describe_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = tensors[type.name].copy()
        self.handle, self.type, self.dtype = handle, type, type.scalar

    def with_element(self, element_ty):
        if (key := (self.name, element_ty.name)) not in siblings:
            siblings[key] = tl.block_type(element_ty, self.shape)
        return siblings[key]

    interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__ = to_numpy, block, tensor
    tl.block_type.with_element_ty = with_element


def _check_each_pair_of_types_once():
    """Before each binary operation it works out the operands' common type, and broadcasts both, as NumPy would."""
    semantic, known, alike = interpreter.interpreter_semantic, {}, set()
    check, broadcast = semantic.binary_op_type_checking_impl, semantic.broadcast_impl_value

    def convert(x, first):
        if not isinstance(x, tl.tensor):
            return first
        if x.type.name == first.type.name:
            return x
        handle = (x if x.dtype.name == first.dtype.name else semantic.cast(x, first.dtype)).handle
        if first.type.is_block() and not x.type.is_block():
            data = handle.data.astype(interpreter._get_np_dtype(handle.dtype), copy=False)
            handle = interpreter.TensorHandle(data, handle.dtype)
        return tl.tensor(handle, first.type)

    def checked(lhs, rhs, *flags, **options):
        left = lhs.type.name if isinstance(lhs, tl.tensor) else repr(lhs)
        right = rhs.type.name if isinstance(rhs, tl.tensor) else repr(rhs)
        if first := known.get(key := (left, right, flags, *options.items())):
            return convert(lhs, first[0]), convert(rhs, first[1])
        known[key] = check(lhs, rhs, *flags, **options)
        return known[key]

    def broadcast_unless_alike(lhs, rhs):
        if (key := (lhs.type.name, rhs.type.name)) in alike:
            return lhs, rhs
        left, right = broadcast(lhs, rhs)
        if left is lhs and right is rhs:
            alike.add(key)
        return left, right

    semantic.binary_op_type_checking_impl, semantic.broadcast_impl_value = checked, broadcast_unless_alike


def _call_builtins_directly():
    """It reaches each through two wrappers, which filter its keywords and check that it is inside a kernel."""

    def patch(obj, name, member, builder, scope):
        fn, semantic = getattr(member, "__wrapped__", member), interpreter.interpreter_semantic
        scope.set_attr(obj, name, lambda *args, _semantic=None, **options: fn(*args, **options, _semantic=semantic))

    interpreter._patch_attr = patch


def _widen_from_a_table():
    """It takes each bfloat16 apart, bit by bit. The table holds its own answers."""
    convert = interpreter._convert_float
    table = convert(np.arange(2**16, dtype=np.uint16), tl.bfloat16, tl.float32, None)

    def converted(data, source, target, rounding):
        if (source.name, target.name) == ("bf16", "fp32"):
            return table[data.view(np.uint16)]
        return convert(data, source, target, rounding)

    interpreter._convert_float = converted
