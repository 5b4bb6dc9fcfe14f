"""Chooses the configs of kernels under `triton.autotune` without timing: from the user's table, or else by a rule."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from samebits._patching import Patcher
from samebits.errors import FormatError, SettingError
from samebits.formats import documents, tuning
from samebits.mode import findings
from samebits.mode.compat import patches
from samebits.runtime import autotuners, dispatch, level
from samebits.runtime.autotuners import Launch


def by_rule(configs: Sequence[Any]) -> list[Any]:
    """In the author's order, with 4 and 8 warps first: lists often start at 1 warp, which is seldom fast."""
    return sorted(configs, key=lambda config: config.num_warps not in (4, 8))


class Chooser:
    """The choices of one scope of the mode. With `save`, what the table lacks is timed and added to it."""

    def __init__(self, path: str | None = None, save: bool = False) -> None:
        self.path = None if path is None else Path(path).resolve()
        self.save = save
        self.table = None if self.path is None or (save and not self.path.exists()) else tuning.read(self.path)
        self._chosen: dict[tuple[Any, ...], Any] = {}

    def run(self, launch: Launch) -> Any:
        key = (launch.tuner, launch.key())
        config = self._chosen.get(key)
        if config is not None:
            return launch.run(config)
        name, candidates = autotuners.kernel_name(launch.tuner), launch.candidates()
        if not candidates:
            raise SettingError(f"The prune_configs_by of {name} leaves it no config. Raise its top_k.")
        listed = self._listed(name, launch, candidates)
        order = by_rule(candidates) if listed is None else [listed]
        for config in order:
            try:
                result = launch.run(config)
            except autotuners.misfits() as error:
                if listed is not None:
                    raise self._mismatch(f"its config for {name} can't run here ({error})") from error
                if config is order[-1]:
                    raise
            else:
                self._chosen[key] = config
                _note(name, config, "rule" if listed is None else "table")
                return result

    def _listed(self, name: str, launch: Launch, candidates: list[Any]) -> Any:
        if self.path is None:
            return None
        place = (name, launch.key_text())
        found = self._find(place, candidates)
        if found is None and self.save:
            return self._add(self.path, place, candidates, launch.fastest(candidates))
        if found is None and self.table is not None and place in self.table.choices:
            held = self.table.choices[place][0]
            raise self._mismatch(f"it gives {name}({place[1]}) the config {held!r:.200}, which that kernel lacks")
        if found is None:
            findings.warn_once(
                f"The tuning table {self.path} lacks a choice for some calls of {name}. They repeat, but may be slow. "
                "Add to the table with `samebits run --save-tuning`."
            )
        return found

    def _find(self, place: tuple[str, str], candidates: list[Any]) -> Any:
        if self.table is None:
            return None
        made_for, here = self.table[:2], autotuners.platform()
        if made_for != here:
            both = "it was made for {!r} and Triton {!r}, and this is {!r} with Triton {!r}"
            raise self._mismatch(both.format(*made_for, *here))
        held = self.table.choices.get(place, ())
        return next((c for wanted in held for c in candidates if autotuners.described(c) == wanted), None)

    def _add(self, path: Path, place: tuple[str, str], candidates: list[Any], fastest: Any) -> Any:
        """The first process to save a choice wins, so that all ranks use what a replay will."""
        with documents.locked(path.parent):
            self.table = tuning.read(path) if path.exists() else tuning.Table(*autotuners.platform(), {})
            earlier = self._find(place, candidates)
            if earlier is not None:
                return earlier
            self.table.choices.setdefault(place, []).append(autotuners.described(fastest))
            tuning.write(path, self.table)
        return fastest

    def _mismatch(self, problem: str) -> FormatError:
        return FormatError(f"The tuning table {self.path} doesn't match this run: {problem}. {tuning.REMEDY}")

    def within(self, path: str | None, save: bool) -> "Chooser":
        """For a scope inside this one. It chooses anew, so that its report lists all that it uses."""
        # A script that names its table can be run to make that table.
        if path is not None and not (self.save and Path(path).resolve() == self.path):
            return Chooser(path, save)
        inner = Chooser()
        inner.path, inner.save, inner.table = self.path, self.save, self.table
        return inner

    def described(self) -> dict[str, str | None]:
        """Its fields in a report."""
        return {
            "tuning_table": None if self.path is None else str(self.path),
            "tuning_hash": None if self.table is None else self.table.digest(),
        }


current = Chooser()


@functools.cache
def install() -> None:
    """Once for the life of the process. It does nothing until the mode is entered."""
    timed = "kernels under triton.autotune are chosen by timing and may not repeat"
    reason = "choose a Triton kernel's config without timing"
    patches.patch_or_warn(reason, "triton.runtime", autotuners.TRITON, _patch_triton, timed)
    patches.patch_compiler(reason, *autotuners.INDUCTOR_CODE, autotuners.forget_timings)
    choose = functools.partial(autotuners.choose_when_compiled, _when_compiled)
    patches.patch_compiler(reason, *autotuners.INDUCTOR_RUNTIME, choose)


def _patch_triton(patch: Patcher, module: Any) -> None:
    def choosing(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not level.current or len(tuner.configs) < 2:
                return original(tuner, *args, **kwargs)
            return current.run(Launch(tuner, args, kwargs))

        dispatch.untraced(run)
        return run

    patch.replace(module.Autotuner, "run", choosing)


def _when_compiled(name: str, configs: list[Any]) -> Any:
    # Compiled code has one choice for all keys, so a table has nothing to say.
    config = by_rule(configs)[0]
    _note(name, config, "rule, compiled")
    return config


def _note(name: str, config: Any, source: str) -> None:
    """Without the key, which may change with every step."""
    settings = ", ".join(f"{setting}={value}" for setting, value in autotuners.described(config).items())
    findings.note("triton_configs", f"{name}: {settings} ({source})")
