"""The kinds of dtype that ops accept."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
INDEX_TYPES = (torch.int64, torch.int32)
# By element size, for ops that only move values.
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
