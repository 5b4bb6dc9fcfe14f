"""Reads what a script saves or asks to have compared: all of it, numbers, strings and keys too."""

from torch import Tensor

from samebits.runtime.watching import as_list
from samebits.tools.record import times
from samebits.tools.record.memory import Memory, Reading, always_compared, marked, plain
from samebits.tools.record.session import Session
from samebits.values.contents import Contents

_NUMBERS = ("float", "float64 float64 ()", "float32 float32 ()")
_WORDS = ("bool", "str")
# A checkpoint may hold a list of a million losses, which one event has no room for.
_MOST_SEPARATE = 4096


def read_given(memory: Memory, contents: Contents) -> list[Reading]:
    """For `digest` and `mark_step`, which set nothing aside."""
    strings = {path: tensor for path, tensor in contents.tensors.items() if contents.labels.get(path) == "str"}
    tensors = [item for item in contents.tensors.items() if item[0] not in strings]
    return [
        *map(always_compared, memory.read_contents(dict(tensors[:_MOST_SEPARATE]), contents.opaque)),
        plain("numbers", _folded(memory, [tensor for _, tensor in tensors[_MOST_SEPARATE:]])),
        plain("text", ascii([_spelt(tensor) for tensor in strings.values()])),
        plain("structure", _structure(contents)),
    ]


def read_saved(session: Session, memory: Memory, contents: Contents) -> list[Reading]:
    """For a checkpoint, in which times and the run's names are marked as such."""
    arrays: dict[str, Tensor] = {}
    numbers: list[float] = []
    strings: list[str] = []
    for path, tensor in contents.tensors.items():
        label = contents.labels.get(path)
        if label in _NUMBERS:
            numbers.append(as_list(tensor))
        elif label == "int":
            numbers.append(int(_spelt(tensor), 16))
        elif label in _WORDS:
            strings.append(_spelt(tensor))
        else:
            arrays[path] = tensor
    separate, text, structure = list(arrays.items()), ascii(strings), _structure(contents)
    exact = [hex(number) if isinstance(number, int) else number for number in numbers]
    return [
        *memory.read_contents(dict(separate[:_MOST_SEPARATE]), contents.opaque),
        plain("numbers", _folded(memory, [tensor for _, tensor in separate[_MOST_SEPARATE:]])),
        *marked(plain("numbers", repr(exact)), _less_times(session, numbers, exact)),
        *read_text(session, "text", text),
        *read_text(session, "structure", structure),
    ]


def _less_times(session: Session, numbers: list[float], exact: list[float | str]) -> str | None:
    others = [None if times.is_time(session, number) else shown for number, shown in zip(numbers, exact, strict=True)]
    return repr(others) if None in others else None


def read_text(session: Session, kind: str, text: str) -> list[Reading]:
    rest = times.without_names(session, text)
    return marked(plain(kind, text), None if rest == text else rest)


def _spelt(tensor: Tensor) -> str:
    return bytes(as_list(tensor)).decode()


def _structure(contents: Contents) -> str:
    return " ".join(f"{path} {label}" for path, label in contents.labels.items())


def _folded(memory: Memory, tensors: list[Tensor]) -> str:
    return repr([(tensor.dtype, tensor.shape, memory.hasher.values(tensor.cpu())) for tensor in tensors])
