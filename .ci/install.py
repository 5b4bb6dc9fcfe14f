"""`uv pip install` into this Python, from the sources that pip is set up to use. uv doesn't read pip's settings."""

import ast
import os
import subprocess
import sys

# For each of pip's settings, uv's option.
OPTIONS = {
    "index-url": "--index-url",
    "extra-index-url": "--extra-index-url",
    "find-links": "--find-links",
    "constraint": "--constraint",
    "trusted-host": "--allow-insecure-host",
}

listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
found = dict(line.split("=", 1) for line in listed.splitlines())
# As in pip, a later section overrides an earlier one.
settings = {
    name: ast.literal_eval(found[f"{section}.{name}"])
    for section in ("global", "install", ":env:")
    for name in (*OPTIONS, "cert")
    if f"{section}.{name}" in found
}
if "cert" in settings:
    os.environ["SSL_CERT_FILE"] = settings.pop("cert")
options = [f"{OPTIONS[name]}={value}" for name, values in settings.items() for value in values.split()]
# pip too takes the best release from all its indexes.
command = [sys.executable, "-m", "uv", "pip", "install", "--index-strategy=unsafe-best-match", *options, *sys.argv[1:]]
sys.exit(subprocess.call(command))
