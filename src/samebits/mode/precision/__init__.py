"""`samebits.precision`: which products may round to TF32."""

from importlib import import_module


def __getattr__(name: str) -> object:
    """Users' pickled models name the class as this package's. It can't be imported above, since it imports us."""
    if name != "precision":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.scope").precision
