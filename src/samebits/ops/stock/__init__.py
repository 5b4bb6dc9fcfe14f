"""Catalog entries and samples of ops that stay with PyTorch and belong to no other family."""
