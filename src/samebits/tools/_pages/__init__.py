"""The offline page for a result. It needs no torch."""
