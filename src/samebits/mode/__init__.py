"""The reproducible mode: seeding, environment, launcher and the table of ATen overrides."""
