"""What was independent stays independent, and still repeats: on generated programs, against plain Python."""

import json
import os
import random
import sys

import pytest

from tests.launcher.test_run import PLAIN, RUN, SCRIPTS, output

# Each takes seconds, so all but the first are left to `make libraries`.
PROGRAMS = int(os.environ.get("SAMEBITS_EXAMPLES", 6))
OWN_GENERATORS = ["Random", "default_rng"]


def generate(rng, depth, pythons):
    """`pythons` holds the steps left that start an interpreter, which take most of the time."""
    program = []
    for _ in range(rng.randint(3, 5) if depth else 12):
        step = rng.choice(["draw"] * 3 + ["seed"] * 2 + ["fork", "fork", "thread", "repeat", "pool", "python"])
        if step == "seed":
            program.append([step, rng.choice(["random", "Random", "numpy"]), rng.randrange(2)])
        elif step == "pool":
            # Which tasks share a global generator is up to timing without the launcher, so there is nothing to compare.
            kind = rng.choice(["Pool", "executor", "threads"])
            kinds = OWN_GENERATORS + ["random"] * (kind != "threads")
            program.append([step, kind, [["seed", "Random", 0], *(["draw", rng.choice(kinds)] for _ in range(2))]])
        elif step == "python" and pythons and not depth:
            program.append([pythons.pop(), generate(rng, 2, [])])
        elif step in ("fork", "thread", "repeat") and depth < 3:
            program.append([step, generate(rng, depth + 1, pythons)])
        else:
            program.append(["draw", rng.choice([*OWN_GENERATORS, "random", "numpy"])])
    return program


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says in which order a shell forked")
@pytest.mark.parametrize("number", [1, *(pytest.param(n, marks=pytest.mark.libraries) for n in range(2, PROGRAMS + 1))])
def test_programs_draw_as_many_distinct_numbers_as_without_us_and_the_same_twice(number):
    rng, pythons = random.Random(number), [["command", "shell"][number % 2]]
    program = generate(rng, 0, pythons)
    program += [[step, generate(rng, 2, [])] for step in pythons]

    def draws(launcher, seed):
        lines = output(
            launcher, SCRIPTS / "program.py", json.dumps(program), seed, OPENBLAS_NUM_THREADS="1"
        ).splitlines()
        return dict(line.split() for line in lines)

    plain, plain_again, ours = draws(PLAIN, "11"), draws(PLAIN, "11"), draws(RUN, "11")
    assert ours == draws(RUN, "11") and ours.keys() == plain.keys()
    # Two draws are equal under the launcher only if they are without it.
    assert len({(ours[place], plain[place]) for place in plain}) == len(set(ours.values()))
    seeded = {place for place in plain if plain[place] == plain_again[place]}
    assert len(plain) - len(seeded) > 10, "the control must vary"
    assert all(ours[place] == plain[place] for place in seeded)
    assert not {ours[place] for place in plain.keys() - seeded} & set(draws(RUN, "12").values())
