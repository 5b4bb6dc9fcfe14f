"""Optimizers, `_foreach_*` ops and loss scaling."""
