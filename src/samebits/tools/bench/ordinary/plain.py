"""Programs that people write in plain torch: a recommender, a tagger and reinforcement learning."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from samebits.ops._core.draws import Draw
from samebits.tools.bench.ordinary.program import (
    LONG_CYCLE,
    SHORT_CYCLE,
    Batch,
    Program,
    batch_size,
    classes,
    is_tiny,
    padding_mask,
    sizes,
    training,
)


def recommender(draw: Draw) -> Program:
    rows, bags = draw.scaled(100_000), draw.scaled(4096)
    with draw.device:
        tables = nn.ModuleList(nn.EmbeddingBag(rows, 64, mode="sum") for _ in range(26))
        head = nn.Sequential(nn.Linear(26 * 64, 256), nn.ReLU(), nn.Linear(256, 1))

    def batch(count: int) -> Batch:
        offsets = torch.arange(bags, device=draw.device) * count // bags
        return [draw.index(count, size=rows) for _ in tables], offsets, classes(draw, bags, 1, of=2).float()

    def loss(ids: list[Tensor], offsets: Tensor, clicks: Tensor) -> Tensor:
        features = torch.cat([table(each, offsets) for table, each in zip(tables, ids, strict=True)], 1)
        return F.binary_cross_entropy_with_logits(head(features), clicks)

    return training(draw, nn.ModuleList([tables, head]), loss, map(batch, sizes(4 * bags, LONG_CYCLE)))


def lstm_tagger(draw: Draw) -> Program:
    words, rows, width = draw.scaled(30_000), batch_size(draw, 64), 8 if is_tiny(draw) else 256
    with draw.device:
        embed, head = nn.Embedding(words, width, padding_idx=0), nn.Linear(2 * width, 17)
        lstm = nn.LSTM(width, width, num_layers=2, bidirectional=True)

    def batch(longest: int) -> Batch:
        mask = padding_mask(draw, rows, longest).flip(0)
        tokens, tags = draw.index(rows, longest, size=words), classes(draw, rows, longest, of=17)
        return tokens * mask, mask.sum(1).cpu(), tags.masked_fill(~mask, -100)

    def loss(tokens: Tensor, lengths: Tensor, tags: Tensor) -> Tensor:
        packed = rnn.pack_padded_sequence(embed(tokens), lengths, batch_first=True, enforce_sorted=False)
        states, _ = rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True)
        return F.cross_entropy(head(states).flatten(0, 1), tags.flatten())

    return training(draw, nn.ModuleList([embed, lstm, head]), loss, map(batch, sizes(40, LONG_CYCLE)))


def ppo(draw: Draw) -> Program:
    """An epoch of two mini-batches over a rollout, from the same weights each time."""
    with draw.device:
        network = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1 + 6))
    start = copy.deepcopy(network.state_dict())

    def rollout(steps: int) -> Batch:
        old_log_probs = draw.between(-2, -1.6, steps)
        return draw.values(steps, 32), classes(draw, steps, of=6), old_log_probs, *draw.values(2, steps)

    def update(*columns: Tensor) -> list[Tensor]:
        network.load_state_dict(start)
        optimiser = torch.optim.Adam(network.parameters(), 3e-4)
        for picked in torch.randperm(len(columns[0]), device=draw.device).chunk(2):
            states, actions, old_log_probs, advantages, returns = (column[picked] for column in columns)
            values, logits = network(states).split([1, 6], 1)
            policy = torch.distributions.Categorical(logits=logits)
            ratio = (policy.log_prob(actions) - old_log_probs).exp()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + 0.01 * policy.entropy()
            (F.mse_loss(values.squeeze(1), returns) / 2 - gain.mean()).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimiser.step()
            optimiser.zero_grad()
        return [weight.detach().clone() for weight in network.parameters()]

    return Program(update, [rollout(steps) for steps in sizes(draw.scaled(4096), LONG_CYCLE)])


def dqn(draw: Draw) -> Program:
    """Double DQN on Atari frames, drawn by priority from a replay buffer that is still filling."""
    with draw.device:
        stages = [(nn.Conv2d(*shape), nn.ReLU()) for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))]
        head = nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6)
    online = nn.Sequential(*(layer for stage in stages for layer in stage), *head)
    target, filled = copy.deepcopy(online), sizes(draw.scaled(10_000), SHORT_CYCLE)
    frames = draw.index(max(filled) + 1, 4, 84, 84, size=256, skewed=False, dtype=torch.uint8)
    actions, rewards = classes(draw, len(frames), 1, of=6), draw.values(len(frames), 1)

    def loss(priorities: Tensor) -> Tensor:
        picked = torch.multinomial(priorities, batch_size(draw, 64), replacement=True)
        with torch.no_grad():
            after = frames[picked + 1] / 255
            wanted = rewards[picked] + 0.99 * target(after).gather(1, online(after).argmax(1, keepdim=True))
        values = online(frames[picked] / 255).gather(1, actions[picked])
        errors = F.smooth_l1_loss(values, wanted, reduction="none").squeeze(1)
        updated = priorities.clone()
        updated[picked] = errors.detach()
        return (errors * priorities[picked] ** -0.4).mean()

    return training(draw, online, loss, [(draw.between(0.1, 1, count),) for count in filled])
