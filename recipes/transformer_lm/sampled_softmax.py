"""A softmax over the target and a sample of the vocabulary (Jean et al. 2015)."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from reprotrain import to_device

from ..layers.precision import widened


def log_uniform_sample(words: int, samples: int) -> tuple[Tensor, int]:
    """Draw ids by Zipf's law until `samples` differ. Return those, and the number of draws."""
    found: dict[int, None] = {}
    tries = 0
    while True:
        draws = (torch.rand(samples, dtype=torch.float64) * math.log(words + 1)).exp().long() - 1
        for word in draws.clamp_(0, words - 1).tolist():
            found[word] = None
            tries += 1
            if len(found) == samples:
                return torch.tensor(list(found)), tries


def log_expected_count(ids: Tensor, words: int, tries: int) -> Tensor:
    """The log of the chance that each id is in a sample that took `tries` draws."""
    chance = torch.log1p(1 / (ids.double() + 1)) / math.log(words + 1)
    return (-torch.expm1(tries * torch.log1p(-chance))).log().float()


def sampled_softmax_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, samples: int
) -> Tensor:
    """The mean loss for hidden [N, H] and weight [V, H], whose rows go by falling frequency."""
    sampled, tries = log_uniform_sample(len(weight), samples)
    sampled = to_device(sampled, targets.device)
    ids, sizes = torch.cat([targets, sampled]), [len(targets), samples]
    true_rows, sampled_rows = F.embedding(ids, weight).split(sizes)
    corrected = bias.index_select(0, ids) - log_expected_count(ids, len(weight), tries)
    true_bias, sampled_bias = corrected.split(sizes)
    true = (hidden * true_rows).sum(1) + true_bias  # [N]
    others = widened(F.linear(hidden, sampled_rows, sampled_bias))  # [N, samples]
    others = others.masked_fill(targets[:, None] == sampled, -1e4)  # the target is no negative
    losses: Tensor = torch.logaddexp(true, others.logsumexp(1)) - true
    return losses.mean()
