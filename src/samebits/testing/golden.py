"""A test's golden digests, one for each platform. docs/reference/formats.md describes the file."""

import platform
import re
from pathlib import Path

import torch
from xxhash import xxh32_hexdigest

from samebits.errors import FormatError
from samebits.formats import report
from samebits.mode import machine
from samebits.version import NUMERICS_VERSION

FORMAT = "samebits-golden"
FORMAT_VERSION = 1
_MOST_NAME = 80


def platform_key() -> str:
    """All that is known to change bits."""
    software, gpu = machine.software(), machine.gpus()["device_name"]
    hardware = [software["cpu_model"], software["cpu_instruction_set"], f"{torch.get_num_threads()} threads", gpu]
    versions = [f"torch {torch.__version__}", f"numerics {NUMERICS_VERSION}"]
    return ", ".join(filter(None, [f"{platform.system()} {platform.machine()}", *hardware, *versions]))


def file_for(test_file: Path, test: str) -> Path:
    """One for each test, so that parallel workers never write the same file."""
    name = re.sub(r"[^a-z0-9_.-]", "_", test)[:_MOST_NAME]
    suffix = "" if name == test else f"-{xxh32_hexdigest(test.encode(errors='replace'))}"
    return test_file.parent / "golden" / test_file.stem / f"{name}{suffix}.json"


def read(path: Path) -> dict[str, dict[str, str]]:
    """By platform, and then by name."""
    if not path.exists():
        return {}
    try:
        with path.open("rb") as file:
            found = report.parse(file.read(report.MAX_BYTES + 1))
        if not isinstance(found, dict) or found.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}".')
        report.check_version(found, FORMAT_VERSION)
        digests = found.get("digests")
        if not isinstance(digests, dict) or not all(isinstance(named, dict) for named in digests.values()):
            raise ValueError("its digests are not listed by platform and name.")
        for digest in (digest for named in digests.values() for digest in named.values()):
            if not isinstance(digest, str):
                raise ValueError(f"it holds {digest!r:.40}, where a digest belongs.")
    except OSError as error:
        raise FormatError(f"Can't read the golden digests {path}: {error.strerror}.") from None
    except ValueError as error:
        raise FormatError(f"Can't use {path} for golden digests: {error} Restore it, or remove it.") from None
    return digests


def store(path: Path, name: str, digest: str) -> None:
    digests = read(path)
    digests.setdefault(platform_key(), {})[name] = digest
    path.parent.mkdir(parents=True, exist_ok=True)
    report.write(path, {"format": FORMAT, "format_version": FORMAT_VERSION, "digests": dict(sorted(digests.items()))})
