"""DQN on gymnasium's CartPole (Mnih et al., arXiv 1312.5602), with double Q-learning.

python examples/dqn.py [--seed 0] [--procs 2]
"""

import argparse
import copy
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import torch
from torch import Tensor, nn

from reprotrain import Config, ReplayBuffer, Rollouts, Trainer

SETTINGS: dict[str, Any] = {
    "epochs": 200,
    "steps_per_epoch": 128,
    "batch_size": 64,
    "optimizer": {"name": "adam", "lr": 2e-3},
    "schedule": {"name": "linear"},
    "clip_norm": 10.0,
    "validation": {"metric": "return", "mode": "max", "every_epochs": 10},
    "checkpoint": {"every_epochs": 50, "keep": 1},
}


@dataclass(frozen=True)
class DqnConfig(Config):
    environments: int = 4
    horizon: int = 64  # steps in each of them, for one round
    capacity: int = 100_000
    discount: float = 0.99
    exploring_epochs: int = 30  # over which the share of random actions falls from 1
    least_epsilon: float = 0.04


class Move(NamedTuple):
    seen: Any
    action: Any
    reward: Any
    following: Any
    has_fallen: Any


class Game:
    """An environment within an episode. What `play` changes in it is saved with the run."""

    def __init__(self, seed: int) -> None:
        self.env = gymnasium.make("CartPole-v1")
        self.observation = torch.tensor(self.env.reset(seed=seed)[0])
        self.returns: list[float] = [0.0]  # the last is that of the episode under way

    def move(self, action: int) -> Move:
        seen, (following, reward, has_fallen, is_cut, _) = self.observation, self.env.step(action)
        self.returns[-1] += float(reward)
        self.observation = torch.tensor(following)
        move = Move(seen, action, torch.tensor(reward), self.observation, has_fallen)
        if has_fallen or is_cut:
            self.observation = torch.tensor(self.env.reset()[0])
            self.returns.append(0.0)
        return move


class Dqn(Trainer):
    config: DqnConfig

    def build_model(self) -> nn.Module:
        hidden = [nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
        online = nn.Sequential(*hidden, nn.Linear(256, 2))
        target = copy.deepcopy(online).requires_grad_(False)
        return nn.ModuleDict({"online": online, "target": target})

    def train_data(self) -> Rollouts:
        seeds = torch.randint(1 << 30, [self.config.environments]).tolist()
        games = [Game(seed) for seed in seeds]
        return Rollouts(self.play, games, into=ReplayBuffer(self.config.capacity))

    def on_epoch_start(self, model: Any) -> None:
        model.target.load_state_dict(model.online.state_dict())

    def play(self, model: Any, game: Game) -> list[Move]:
        config, moves = self.config, []
        epsilon = max(config.least_epsilon, 1 - (self.epoch - 1) / config.exploring_epochs)
        for _ in range(config.horizon):
            explores = random.random() < epsilon
            moves.append(game.move(random.randrange(2) if explores else self.best(model, game)))
        while len(game.returns) > 1:
            self.log("episode", game.returns.pop(0))
        return moves

    def best(self, model: Any, game: Game) -> int:
        return int(model.online(game.observation.to(self.device)).argmax())

    def loss(self, model: Any, batch: Move) -> Tensor:
        with torch.no_grad():
            choices = model.online(batch.following).argmax(1, keepdim=True)
            later = model.target(batch.following).gather(1, choices)[:, 0]
            targets = batch.reward + self.config.discount * later * ~batch.has_fallen
        values = model.online(batch.seen).gather(1, batch.action[:, None])[:, 0]
        return nn.functional.smooth_l1_loss(values, targets)

    def eval_data(self, split: str) -> range:
        return range(10) if split == "valid" else range(100, 200)  # the episodes' seeds

    def eval_step(self, model: Any, seeds: Tensor) -> dict[str, float]:
        games = [Game(seed) for seed in seeds.tolist()]
        for game in games:
            while len(game.returns) == 1:
                game.move(self.best(model, game))
        return {"return": sum(game.returns[0] for game in games) / len(games)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--procs", type=int, default=1)
    Dqn(**SETTINGS | vars(parser.parse_args())).fit()


if __name__ == "__main__":
    main()
