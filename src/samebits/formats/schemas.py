"""Checks parsed JSON against a msgspec schema, and names the value that doesn't fit.

The standard library does the parsing: msgspec's parser refuses UTF-16, NaN and the surrogates that stand for a path's
undecodable bytes.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

_T = TypeVar("_T")

Natural = Annotated[int, msgspec.Meta(ge=0)]
# What an environment variable can hold. The surrogates that are allowed stand for bytes that aren't UTF-8.
Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00\ud800-\udc7f\udd00-\udfff]*\Z")]


def checked(found: object, schema: type[_T]) -> _T:
    """Drops the fields that the schema doesn't know, and raises `ValueError` if another doesn't fit."""
    try:
        return msgspec.convert(found, schema)
    except UnicodeEncodeError as error:
        raise ValueError(f"it holds {error.object!r:.40}, where a name belongs.") from None
    except msgspec.ValidationError as error:
        raise ValueError(_explained(str(error), found)) from None


def _holds(value: object, key: str | int) -> bool:
    if isinstance(key, str):
        return isinstance(value, Mapping) and key in value
    return isinstance(value, list | tuple) and key < len(value)


def _explained(error: str, found: object) -> str:
    """msgspec gives the place but not the value, as in "Expected `int`, got `str` - at `$.at_start.threads`"."""
    problem, _, path = error.replace("`", "").partition(" - at $")
    if missing := problem.partition("missing required field ")[2]:
        return f"the field {f'{path}.{missing}'.lstrip('.')} is missing."
    places: list[tuple[str, Any]] = [("", found)]
    for step, name, index in re.findall(r"(\.(\w+)|\[(\d+)\]|\[\.\.\.\])", path):
        if name or index:
            # Past a dict, the other keys' values may have any shape.
            key = name or int(index)
            places = [(place + step, value[key]) for place, value in places if _holds(value, key)]
        else:
            # It doesn't say under which key of a dict.
            dicts = [(place, value) for place, value in places if isinstance(value, dict)]
            places = [(f"{place}[{key!r:.80}]", item) for place, value in dicts for key, item in value.items()]
    if not (path or problem.startswith("Expected")):
        # From a schema's own `__post_init__`.
        return problem
    wanted, _, kind = re.sub("matching regex .*", "with no NUL or lone surrogate", problem).partition(", got ")
    wanted = re.sub("Invalid enum value .*", "Expected a name that this samebits knows", wanted)
    kind = {"null": "NoneType", "array": "list", "object": "dict"}.get(kind, kind)
    for place, value in places:
        if len(places) == 1 or type(value).__name__ == kind:
            return f"{place.lstrip('.') or 'it'} is {value!r:.40}; {wanted[0].lower()}{wanted[1:]}."
    return f"in {path.lstrip('.')}, {wanted[0].lower()}{wanted[1:]}."
