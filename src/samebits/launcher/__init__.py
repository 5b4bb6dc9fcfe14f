"""The launcher. `command` prepares the environment; `start` then runs in every Python process that inherits it."""
