"""Scatters, gathers and embeddings."""
