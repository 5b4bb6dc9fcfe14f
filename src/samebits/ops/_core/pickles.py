"""A model that was saved whole names each plan and function in it by the module that held it at the time."""

import sys

# The modules of `samebits.ops` that such files name.
_STORED = "causal_conv embeddings grouped indexing logits planning projection recurrent routing sparse tokens"


def answer_to_stored_names(package: str) -> None:
    """Let pickle find the package's public names there. It imports the package first."""
    public = sys.modules[package]
    for name in _STORED.split():
        module = sys.modules.setdefault(f"{package}.{name}", public)
        if module is not public:
            found = {each: getattr(public, each) for each in public.__all__}
            vars(module).update({each: x for each, x in found.items() if x.__module__.startswith(module.__name__)})
