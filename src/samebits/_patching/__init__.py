"""The one way to patch another package."""
