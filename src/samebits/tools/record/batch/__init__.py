"""Runs a call on other batches of the same rows, and finds the first op at which a row's result changes."""
