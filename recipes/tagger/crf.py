"""A linear-chain conditional random field. Shapes: B sentences, T words, L tags."""

import torch
from torch import Tensor, nn

from ..text.batching import length_mask


class Crf(nn.Module):
    def __init__(self, tags: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.zeros(tags))
        self.transitions = nn.Parameter(torch.zeros(tags, tags))  # from a row's tag to a column's
        self.last = nn.Parameter(torch.zeros(tags))

    def forward(self, emissions: Tensor, tags: Tensor, lengths: Tensor) -> Tensor:
        """Return each sentence's negative log-likelihood, [B], for emissions [B, T, L]."""
        present = length_mask(lengths, tags.shape[1])
        gold = nn.functional.one_hot(tags, len(self.first)) * present[:, :, None].to(
            emissions.dtype
        )
        ends = (present & ~length_mask(lengths - 1, tags.shape[1]))[:, :, None]  # [B, T, 1]
        emissions = self._with_borders(emissions, ends)
        moves = (gold[:, :-1] @ self.transitions) * gold[:, 1:]
        path = (emissions * gold).sum((1, 2)) + moves.sum((1, 2))

        first, *rest = emissions.unbind(1)
        totals = [first]  # log of the summed scores of all paths to each tag
        for emission in rest:
            totals.append((totals[-1][:, :, None] + self.transitions).logsumexp(1) + emission)
        return (torch.stack(totals, 1) * ends).sum(1).logsumexp(1) - path

    def decode(self, emissions: Tensor, lengths: Tensor) -> list[list[int]]:
        """The best path of each sentence, by Viterbi's algorithm."""
        ends = torch.arange(emissions.shape[1], device=lengths.device) == lengths[:, None] - 1
        first, *rest = self._with_borders(emissions, ends[:, :, None]).unbind(1)
        best, sources = [first], [first.argmax(1, keepdim=True).expand_as(first)]
        for emission in rest:
            score, source = (best[-1][:, :, None] + self.transitions).max(1)
            best.append(score + emission)
            sources.append(source)
        final, paths = torch.stack(best, 1)[ends].argmax(1).tolist(), []
        for tag, back, length in zip(
            final, torch.stack(sources, 1).tolist(), lengths.tolist(), strict=True
        ):
            path = [tag]
            for step in range(length - 1, 0, -1):
                path.append(back[step][path[-1]])
            paths.append(path[::-1])
        return paths

    def _with_borders(self, emissions: Tensor, ends: Tensor) -> Tensor:
        starts = nn.functional.pad(self.first[None], (0, 0, 0, emissions.shape[1] - 1))
        return emissions + starts + ends * self.last
