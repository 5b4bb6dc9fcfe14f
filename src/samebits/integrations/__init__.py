"""Callbacks for training frameworks: `lightning`, `pytorch_lightning` and `transformers` each hold one.

The other modules here are private. docs/guides/resume.md is the manual.
"""
