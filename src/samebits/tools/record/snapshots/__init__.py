"""Keeps what each step begins with, and saves it for the steps that `samebits replay` is to run again."""
