"""Takes needless work, and a fault, out of Triton's interpreter. What a kernel computes stays the same."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


@cache
def hurry():
    _patch_once_a_launch()
    _xor_whole_arrays()
    _describe_each_type_once()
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
    numpy_types, blocks, tensors = {}, {}, {}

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
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__ = to_numpy, block, tensor
