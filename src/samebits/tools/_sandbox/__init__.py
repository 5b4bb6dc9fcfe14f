"""Runs a command so that the user's files are afterwards as they were before. It needs no torch.

For each run the caller (`running`) starts a supervisor, which forks the command. Writes land in overlay mounts where
the system allows those. Any other change waits until the supervisor has saved the file in a journal, and is rolled
back afterwards. The supervisor learns of it through a seccomp filter, or failing that through hooks in Python.
"""
