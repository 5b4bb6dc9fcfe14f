import subprocess
import sys
from pathlib import Path

LOAD = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)
from samebits import ops
assert len(model.functions) == 37 and all(getattr(ops, name) is found for name, found in model.functions.items())
x = torch.tensor([[1.0], [2.0], [4.0]])
print(*torch.cat([ops.index_add(0 * x, 0, model.edges, x), ops.permute_tokens(x, model.tokens)]).flatten().tolist())
"""


def test_a_whole_model_from_the_first_release_opens_with_its_plans_and_functions():
    stored = Path(__file__).parents[1] / "samples" / "model_with_plans_v1.pt"
    assert subprocess.check_output([sys.executable, "-c", LOAD, stored], text=True) == "2.0 0.0 5.0 2.0 1.0 4.0\n"
