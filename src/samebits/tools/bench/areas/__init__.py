"""A module for each area of targets.csv. Its `WORKLOADS` maps each of the area's names to a builder."""
