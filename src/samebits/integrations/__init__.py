"""Callbacks for training frameworks: `lightning`, `pytorch_lightning` and `transformers` each hold one.

The other modules here are private. docs/frameworks.md is the manual.
"""
