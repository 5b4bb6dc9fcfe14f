"""Keyed sampling: draws that depend on a row's key and position alone."""

import threading

import pytest
import torch

import samebits
from samebits import SamebitsError, SamebitsWarning, keyed_sample, keyed_sampling
from samebits.ops._core import backend
from samebits.ops.random.reference import keyed as reference
from tests.harness import DEVICES, counting, kernels_on_cpu


def weights_of(rows, width, dtype=torch.float32):
    return (3 * torch.randn(rows, width, generator=torch.Generator().manual_seed(width))).softmax(1).to(dtype)


def surprise(drawn, weights):
    """Pearson's chi-squared, in standard deviations above its mean. It is infinite if a weight of zero was drawn."""
    expected = weights.double() / weights.double().sum() * drawn.numel()
    counts, possible = drawn.flatten().bincount(minlength=len(weights)), expected > 0
    if counts[~possible].any():
        return torch.inf
    freedom = int(possible.sum()) - 1
    return float((((counts - expected)[possible] ** 2 / expected[possible]).sum() - freedom) / (2 * freedom) ** 0.5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_draws_the_same_alone_and_in_any_batch(device):
    weights, keys, positions = weights_of(9, 300).to(device), [5, "a", -1, 2**70, 0, 1, 2, "b", 3], list(range(9))
    state = torch.get_rng_state()
    with counting() as ran:
        whole = keyed_sample(weights, keys, positions, seed=1).tolist()
    assert ran["keyed_sample"] == 1 and torch.equal(state, torch.get_rng_state())
    assert whole == [keyed_sample(weights[i : i + 1], [keys[i]], i, seed=1).item() for i in range(9)]
    assert whole[::-1] == keyed_sample(weights.flip(0), keys[::-1], torch.arange(9).flip(0), seed=1).tolist()
    assert whole == keyed_sample(torch.nn.functional.pad(weights, (0, 20)), keys, positions, seed=1).tolist()
    assert whole != keyed_sample(weights, keys, positions, seed=2).tolist()
    with samebits.reproducible(1, across="batches"):
        assert whole == keyed_sample(weights, keys, positions).tolist()


def test_the_draws_are_those_of_splitmix64_in_plain_integers():
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    step, keys = 0x9E3779B97F4A7C15, [0, 1, -7, 2**62]
    assert mix(step) == 0xE220A8397B1DCDAF  # The published first output for the seed 0.
    expected = [mix((mix((key * step - 3) % 2**64) + 11 * step) % 2**64) >> 52 for key in keys]
    assert reference.draw(torch.ones(4, 4096), torch.tensor(keys), torch.full((4,), 5), 6, -3)[0].tolist() == expected
    # Stored samples depend on these.
    assert keyed_sample(torch.ones(2, 1000), [0, "a"], 0, seed=0).tolist() == [542, 708]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_draws_follow_the_weights_and_are_independent(dtype):
    weights, count = torch.tensor([0, 8, 0.3, 1, 0, 3, 0.5, 0], dtype=dtype), 40_000
    rows, numbers, same = weights.expand(count, 8), torch.arange(count), torch.zeros(count, dtype=torch.int64)
    by_key, by_position = keyed_sample(rows, numbers, 0, seed=0), keyed_sample(rows, same, numbers, seed=0)
    assert surprise(by_key, weights) < 4 and surprise(by_position, weights) < 4
    assert surprise(by_key, weights**1.05) > 4
    pairs = torch.outer(weights.double(), weights.double()).flatten()
    neighbours = [keyed_sample(rows, numbers, 1, seed=0), keyed_sample(rows, numbers, 0, seed=1), by_position]
    for other in (*neighbours, by_key.roll(1)):
        assert surprise(by_key * 8 + other, pairs) < 4


def check_kernel(device):
    for width, dtype in [(1, torch.float32), (700, torch.float16), (2 * 8192, torch.float32), (20_001, torch.float32)]:
        weights = weights_of(9, width, dtype)
        weights[1] *= 1e-40 if dtype == torch.float32 else 1
        weights[2, :-1], weights[2, -1] = 0, 1
        weights[5, 0], weights[6, -1], weights[7, 0], weights[8] = torch.nan, torch.inf, -1, 0
        given = weights, torch.arange(9) * -(2**59), torch.arange(9)
        for seed in (3, -(2**63) + 5):
            expected, sound = reference.draw(*given, 2**40, seed)
            there = [each.to(device) for each in given]
            kernel = backend.pick(reference.draw, there[0])
            assert ".kernels." in kernel.__module__
            drawn, valid = kernel(*there, 2**40, seed)
            assert valid.tolist() == sound.tolist() == [True] * 5 + [False] * 4
            assert drawn[:5].tolist() == expected[:5].tolist()


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_kernel_draws_what_the_reference_does():
    with kernels_on_cpu():
        check_kernel("cpu")


@pytest.mark.gpu
def test_the_gpu_draws_what_the_cpu_does_and_never_waits():
    check_kernel("cuda")
    weights = weights_of(32, 50_257, torch.bfloat16)
    there = weights.cuda()
    keyed_sample(there, range(32), 0, seed=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with keyed_sampling(range(32), seed=0, start=4):
            drawn = torch.multinomial(there, 1)[:, 0], keyed_sample(there, range(32), 4, seed=0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert drawn[0].tolist() == drawn[1].tolist() == keyed_sample(weights, range(32), 4, seed=0).tolist()


def test_a_block_keys_multinomial_in_its_own_thread_only():
    weights, keys, seen = weights_of(4, 500), [3, 1, 4, 1], []
    with samebits.reproducible(5):
        own = torch.multinomial(weights, 1, generator=torch.Generator().manual_seed(0))
        with keyed_sampling(keys, start=[0, 0, 7, 7]):
            drawn = [torch.multinomial(weights, 1)[:, 0], torch.distributions.Categorical(weights).sample()]
            assert torch.equal(own, torch.multinomial(weights, 1, generator=torch.Generator().manual_seed(0)))
            drawn.append(torch.multinomial(weights, 1, out=torch.empty(0, dtype=torch.int64))[:, 0])
            (thread := threading.Thread(target=lambda: seen.append(torch.multinomial(weights[:3], 1)))).start()
            thread.join()
            with pytest.raises(RuntimeError, match="n_sample"):
                torch.multinomial(weights, 501)
        for n, found in enumerate(drawn):
            assert torch.equal(found, keyed_sample(weights, keys, [n, n, n + 7, n + 7]))
    assert len(seen) == 1 and torch.multinomial(weights[0], 2).shape == (2,)


def test_several_draws_with_and_without_replacement():
    weights, count = torch.tensor([4.0, 0, 2, 1]), 20_000
    with keyed_sampling([0], repeats=count, seed=0):
        free, distinct = (torch.multinomial(weights.expand(count, 4), 4, again) for again in (True, False))
    assert surprise(free[:, 0] * 4 + free[:, 3], torch.outer(weights, weights).flatten()) < 4
    second = weights * (1 - torch.eye(4)) / (7 - weights[:, None])
    assert surprise(distinct[:, 0] * 4 + distinct[:, 1], (weights[:, None] * second).flatten()) < 4
    assert torch.equal(distinct.sort(1).values, torch.arange(4).expand(count, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: keyed_sample(x[0], [0], 0, seed=0), r"shape \[rows, categories\]"),
        (lambda x: keyed_sample(x, [0], 0, seed=0), "1 keys for 2 rows"),
        (lambda x: keyed_sample(x, "ab", 0, seed=0), "a key for each row"),
        (lambda x: keyed_sample(x, [0.5, 1], 0, seed=0), "not 0.5"),
        (lambda x: keyed_sample(x, torch.ones(2), 0, seed=0), "keys must hold an integer"),
        (lambda x: keyed_sample(x, [0, 1], [0], seed=0), "1 entries for 2 keys"),
        (lambda x: keyed_sample(x, [0, 1], -1, seed=0), "positions must be from 0"),
        (lambda x: keyed_sample(x, [0, 1], 0), "no seed to use"),
        (lambda x: keyed_sample(x[:, :0], [0, 1], 0, seed=0), "0 categories"),
        (lambda x: keyed_sample(x.log(), [0, 1], 0, seed=0), "negative entry"),
        (lambda x: keyed_sample(x.double().log(), [0, 1], 0, seed=0), "negative entry"),
        (lambda x: keyed_sample(x * 0, [0, 1], 0, seed=0), "only zeros"),
        (lambda x: keyed_sampling([0], seed=0)(torch.multinomial)(x, 1), "`num_return_sequences` as `repeats`"),
    ],
)
def test_bad_calls_say_what_is_wrong(call, message):
    with pytest.raises((TypeError, RuntimeError, SamebitsError), match=message):
        call(weights_of(2, 5))


def test_a_block_that_drew_nothing_warns():
    with pytest.warns(SamebitsWarning, match="do_sample=True"), keyed_sampling([0], seed=0):
        pass


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=24, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    config.bos_token_id = config.eos_token_id = None
    with samebits.reproducible(deterministic=False):
        return transformers.GPT2LMHeadModel(config).eval()


def generate(model, prompts, new=8, **options):
    longest = max(map(len, prompts))
    tokens = torch.tensor([[0] * (longest - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts])
    options |= {"do_sample": True, "max_new_tokens": new, "pad_token_id": 0}
    return model.generate(tokens, attention_mask=mask, **options)[:, longest:].tolist()


@pytest.mark.parametrize("options", [{"top_p": 0.9, "temperature": 1.5}, {"num_beams": 2}])
def test_generate_gives_a_prompt_one_text_in_any_company(model, options):
    prompts = [[5, 6, 7, 8, 9], [1, 2], [3]]
    with samebits.reproducible(1):
        with keyed_sampling(["a", "b", "c"]):
            together = generate(model, prompts, **options)
        for key, prompt, expected in zip("abc", prompts, together, strict=True):
            with keyed_sampling([key]):
                assert generate(model, [prompt], **options) == [expected]
    unkeyed = samebits.reproducible(1)(generate)
    assert unkeyed(model, prompts, **options)[1:] != unkeyed(model, prompts[1:], **options)


def test_generate_with_several_sequences_and_in_two_parts(model):
    with samebits.reproducible(1):
        with keyed_sampling([7, 8], repeats=3):
            six = generate(model, [[1, 2], [3]], num_return_sequences=3)
            with pytest.raises(SamebitsError, match="a block for each call"):
                generate(model, [[1, 2], [3]], num_return_sequences=3)
        with keyed_sampling([8], repeats=2):
            assert generate(model, [[3]], num_return_sequences=2) == six[3:5]
        with keyed_sampling([8], start=5):
            assert generate(model, [[3, *six[3][:5]]], new=3) == [six[3][5:]]
    assert len(set(map(tuple, six))) == 6


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"top_k": 4}, {"top_p": 0.7, "temperature": 1.5}])
def test_generate_draws_from_the_warped_distribution(model, options):
    prompt, count = torch.tensor([[1, 2]]), 4000
    options = {"do_sample": True, "max_new_tokens": 1, "pad_token_id": 0, "top_k": 0} | options
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    stock = model.generate(prompt, **options)
    with keyed_sampling([0], repeats=count, seed=0):
        keyed = model.generate(prompt, num_return_sequences=count, **options)
    torch.testing.assert_close(keyed.scores[0][:1], stock.scores[0])
    assert surprise(keyed.sequences[:, -1], stock.scores[0][0].softmax(0)) < 4
    assert surprise(keyed.sequences[:, -1], stock.logits[0][0].softmax(0)) > 4
