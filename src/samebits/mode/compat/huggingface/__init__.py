"""Gives transformers' language models our kernels under the mode."""

from samebits.mode.compat.huggingface.hooks import install

__all__ = ["install"]
