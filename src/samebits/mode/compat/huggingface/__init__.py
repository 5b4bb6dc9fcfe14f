"""Gives transformers' language models our kernels while the switch is on."""

from samebits.mode.compat.huggingface.hooks import install

__all__ = ["install"]
