"""The table of ATen ops that reach our kernels while the switch is on."""


def install() -> None:
    """Register the table, once for the life of the process. It does nothing until `switch.on` is set."""
