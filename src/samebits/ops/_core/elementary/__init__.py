"""Elementary functions, written once in IEEE operations.

`functions.py` defines them, and `terms.py` turns a definition into a list of steps. The modules `elementary.py` in
`reference/`, `cpu/` and `kernels/` run those steps in plain torch, in C and in Triton, for the same bits.
`_core/elementwise.py` runs any such formula on tensors.
"""
