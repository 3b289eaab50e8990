"""PPO on gymnasium's CartPole (Schulman et al., arXiv 1707.06347).

python examples/ppo.py [--seed 0] [--procs 2]
"""

import argparse
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from reprotrain import Config, Rollouts, Trainer

SETTINGS: dict[str, Any] = {
    "epochs": 30,
    "batch_size": 256,
    "optimizer": {"name": "adam", "lr": 1e-3, "eps": 1e-5},
    "clip_norm": 0.5,
    "loss_weights": {"value": 0.5, "entropy": 0.0},
    "validation": {"metric": "return", "mode": "max", "every_epochs": 5},
    "checkpoint.every_epochs": 5,
}


@dataclass(frozen=True)
class PpoConfig(Config):
    environments: int = 8
    horizon: int = 256  # steps in each of them, for one round
    passes: int = 10  # over a round, at most
    discount: float = 0.99
    trace_decay: float = 0.95
    clip: float = 0.2
    target_kl: float = 0.02


class Game:
    """An environment within an episode. What `play` changes in it is saved with the run."""

    def __init__(self, seed: int) -> None:
        self.env = gymnasium.make("CartPole-v1")
        self.observation = torch.tensor(self.env.reset(seed=seed)[0])
        self.score = 0.0


def network(outputs: int) -> nn.Module:
    hidden = [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Ppo(Trainer):
    config: PpoConfig

    def build_model(self) -> nn.Module:
        return nn.ModuleDict({"actor": network(2), "critic": network(1)})

    def train_data(self) -> Rollouts:
        seeds = torch.randint(1 << 30, [self.config.environments]).tolist()
        return Rollouts(self.play, [Game(seed) for seed in seeds], passes=self.config.passes)

    def play(self, model: Any, game: Game) -> list[tuple[Tensor, ...]]:
        """Go on with a game, and estimate the advantage of each move."""
        moves = [self.move(model, game) for _ in range(self.config.horizon)]
        seen, actions, following, rewards, has_fallen, is_over = map(
            torch.stack, zip(*moves, strict=True)
        )
        values, later = model.critic(seen)[:, 0], model.critic(following)[:, 0]
        errors = rewards + self.config.discount * later * ~has_fallen - values
        advantages, decay = errors.clone(), self.config.discount * self.config.trace_decay
        for time in reversed(range(len(moves) - 1)):
            advantages[time] += decay * advantages[time + 1] * ~is_over[time]
        chances = Categorical(logits=model.actor(seen)).log_prob(actions)
        standard = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return list(zip(seen, actions, chances, standard, advantages + values, strict=True))

    def move(self, model: Any, game: Game) -> list[Tensor]:
        seen = game.observation.to(self.device)
        action = torch.multinomial(model.actor(seen).softmax(0), 1)[0]
        following, reward, has_fallen, is_cut, _ = game.env.step(action.item())
        game.observation, game.score = torch.tensor(following), game.score + float(reward)
        if is_over := has_fallen or is_cut:
            self.log("episode", game.score)
            game.observation, game.score = torch.tensor(game.env.reset()[0]), 0.0
        outcome = following, reward, has_fallen, is_over
        return [seen, action, *(torch.tensor(each, device=self.device) for each in outcome)]

    def loss(self, model: Any, batch: list[Tensor]) -> dict[str, Tensor]:
        seen, actions, old, advantages, targets = batch
        policy = Categorical(logits=model.actor(seen))
        ratio = (policy.log_prob(actions) - old).exp()
        clipped = ratio.clamp(1 - self.config.clip, 1 + self.config.clip)
        self.log("kl", (ratio - 1 - ratio.log()).mean())
        return {
            "policy": -torch.minimum(ratio * advantages, clipped * advantages).mean(),
            "value": nn.functional.mse_loss(model.critic(seen)[:, 0], targets),
            "entropy": -policy.entropy().mean(),
        }

    def on_step_end(self, model: Any, metrics: Any) -> None:
        if metrics["kl"] > self.config.target_kl:  # too far from the policy that played
            self.stop_epoch()

    def eval_data(self, split: str) -> range:
        return range(10) if split == "valid" else range(100, 200)  # the episodes' seeds

    def eval_step(self, model: Any, seeds: Tensor) -> dict[str, float]:
        returns = [self.best_play(model, seed) for seed in seeds.tolist()]
        return {"return": sum(returns) / len(returns)}

    def best_play(self, model: Any, seed: int) -> float:
        game, is_over = Game(seed), False
        while not is_over:
            action = model.actor(game.observation.to(self.device)).argmax().item()
            following, reward, has_fallen, is_cut, _ = game.env.step(action)
            game.observation, game.score = torch.tensor(following), game.score + float(reward)
            is_over = has_fallen or is_cut
        return game.score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--procs", type=int, default=1)
    Ppo(**SETTINGS | vars(parser.parse_args())).fit()


if __name__ == "__main__":
    main()
