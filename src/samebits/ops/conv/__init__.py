"""Convolutions whose outputs depend on their own windows alone."""
