"""Prints the files of a directory by every usual route."""

import glob
import json
import os
import pickle
import shutil
import sys
import tempfile
from os import listdir
from pathlib import Path

root = sys.argv[1]
descriptor = os.open(root, os.O_RDONLY)
with os.scandir(root) as entries:
    scanned = [entry for entry in entries if entry.is_file() and entry.stat().st_size == 0]
copied = []
with tempfile.TemporaryDirectory() as target:
    shutil.copytree(root, target, dirs_exist_ok=True, copy_function=lambda source, _: copied.append(source))


class Holder:
    lister = os.listdir


os.chdir(root)
routes = {
    "listdir": listdir(root),
    "listdir of nothing": os.listdir(),
    "listdir by keyword": os.listdir(path=Path(root)),
    "listdir of bytes": os.listdir(os.fsencode(root)),
    "listdir of a descriptor": os.listdir(descriptor),
    "listdir in a class": Holder().lister(root),
    "listdir pickled": pickle.loads(pickle.dumps(os.listdir))(root),
    "scandir": scanned,
    "scandir of bytes": os.scandir(os.fsencode(root)),
    "scandir of a descriptor": os.scandir(descriptor),
    "walk": next(os.walk(root))[2],
    "fwalk": next(os.fwalk(root))[2],
    "glob": glob.glob("*.txt"),
    "iglob": glob.iglob("**/*.txt", recursive=True),
    "iterdir": Path(root).iterdir(),
    "Path.glob": Path(root).glob("*.txt"),
    "Path.rglob": Path(root).rglob("*.txt"),
    "copytree": copied,
}
if hasattr(Path, "walk"):
    routes["Path.walk"] = next(Path(root).walk())[2]
assert {os.listdir, os.scandir} <= os.supports_fd and shutil.rmtree.avoids_symlink_attacks
print(json.dumps({route: [os.path.basename(os.fsdecode(x)) for x in found] for route, found in routes.items()}))
