"""Runs a command so that the user's files are afterwards as they were before. It needs no torch."""
