"""Watches a running process and writes its trace."""
