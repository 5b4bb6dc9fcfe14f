"""Reinforcement learning in the style of GRPO, on a small Llama that learns to count upwards.

The sampler decodes left-padded prompts from a cache, without gradients. The trainer scores the same texts in one pass,
right-padded, in micro-batches and with gradients. Across batches their log-probabilities have the same bits, so the KL
divergence between them is exactly 0. `--across runs` shows what it is otherwise.
"""

import argparse

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import samebits

PAD, VOCABULARY = 0, 12
PROMPTS, GROUP, NEW_TOKENS, MICRO_BATCH = 6, 8, 4, 16


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def sample(model: PreTrainedModel, prompts: list[Tensor], step: int) -> tuple[Tensor, Tensor]:
    """GROUP completions of each prompt, and the log-probability of each of their tokens."""
    tokens = pad_sequence(prompts, batch_first=True, padding_value=PAD, padding_side="left")
    with samebits.keyed_sampling([f"{step}/{number}" for number in range(len(prompts))], repeats=GROUP):
        output = model.generate(
            tokens,
            attention_mask=tokens != PAD,
            do_sample=True,
            num_return_sequences=GROUP,
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
    completions = output.sequences[:, -NEW_TOKENS:]
    return completions, log_probabilities(torch.stack(output.logits, 1), completions)


def score(model: PreTrainedModel, prompts: list[Tensor], completions: Tensor) -> Tensor:
    texts = [torch.cat(parts) for parts in zip(prompts, completions, strict=True)]
    logits = model(pad_sequence(texts, batch_first=True, padding_value=PAD), use_cache=False).logits
    predicting = [row[len(prompt) - 1 :][:NEW_TOKENS] for row, prompt in zip(logits, prompts, strict=True)]
    return log_probabilities(torch.stack(predicting), completions)


def rewards_of(prompts: list[Tensor], completions: Tensor) -> Tensor:
    """The share of tokens that are one more than the token before."""
    before = torch.cat([torch.stack([prompt[-1:] for prompt in prompts]), completions[:, :-1]], 1)
    return (completions == (before + 1) % VOCABULARY).float().mean(1)


def train_step(model: PreTrainedModel, optimizer: torch.optim.Optimizer, step: int) -> str:
    lengths = torch.randint(1, 20, (PROMPTS,)).tolist()
    prompts = [torch.randint(1, VOCABULARY, (length,)).to(model.device) for length in lengths]
    completions, sampled = sample(model, prompts, step)
    prompts = [prompt for prompt in prompts for _ in range(GROUP)]
    rewards = rewards_of(prompts, completions).view(PROMPTS, GROUP)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)

    optimizer.zero_grad()
    gaps = []
    for start in range(0, len(prompts), MICRO_BATCH):
        part = slice(start, start + MICRO_BATCH)
        gap = score(model, prompts[part], completions[part]) - sampled[part]
        (-(gap.exp() * advantages[part]).sum() / completions.numel()).backward()
        gaps.append(gap.detach().double())
    optimizer.step()

    gap = torch.cat(gaps)
    # Schulman's estimator, to which each token that differs adds a positive amount.
    kl = (gap.expm1() - gap).mean()
    return f"{step:>4}{rewards.mean():>8.2f}{kl:>10.2g}{int((gap != 0).sum()):>10} of {gap.numel()}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--across", choices=["runs", "batches"], default="batches")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=PAD,
        eos_token_id=None,
    )
    with samebits.reproducible(0, across=options.across):
        model = AutoModelForCausalLM.from_config(config).to(options.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        print("step  reward        KL  log-probabilities that differ")
        for step in range(options.steps):
            print(train_step(model, optimizer, step))


if __name__ == "__main__":
    main()
