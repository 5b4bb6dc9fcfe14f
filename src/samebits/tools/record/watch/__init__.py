"""Hooks on what a script does. Each takes notes, and applies an experiment's interventions."""
