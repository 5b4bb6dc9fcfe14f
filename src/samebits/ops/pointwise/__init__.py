"""Elementwise ops. Across batches only a CPU's are replaced, and those across hardware are in `hardware/`."""
