"""One step of adaptive flow-MCMC (Gabrie, Rotskoff and Vanden-Eijnden 2022)."""

from dataclasses import replace

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.runtime import compiled
from fieldflow.core.system import System
from fieldflow.core.target import Target, pullback, tempered, value_and_gradient
from fieldflow.kernels.independence import Weighted, independence_moves
from fieldflow.kernels.walkers import LocalMoves
from fieldflow.training.objective import excess, forward_kl_factors, reverse_kl_forces
from fieldflow.training.optimizer import GuardedAdam
from fieldflow.training.rare_states import RareStates

STEPS_PER_LOCAL_MOVE = 8
# The forward gradient is the noisier one. What it alone sees, Adam rescales whatever the weight.
FORWARD_KL_WEIGHT = 0.2


class Trainer:
    """A flow and the persistent walkers that it learns from. A step never waits for the device."""

    def __init__(
        self,
        system: System,
        target: Target,
        flow: Flow,
        walkers: Tensor,
        moves: LocalMoves,
        generator: torch.Generator,
        compile: bool = False,
    ) -> None:
        self.target, self.flow = target, flow
        self.moves, self.generator = moves, generator
        self.walkers, self.walker_log_prob = walkers, value_and_gradient(target, walkers)[0]
        self.rare_states = RareStates(system, walkers)
        self.optimizer = GuardedAdam(flow.parameters())
        compile = compile and system.training_style.compiles_flow
        self.push = compiled(flow.forward, compile)
        self.log_q = compiled(flow.log_prob, compile)
        self.steps = 0

    def step(self, learning_rate: float, temperature: float = 1.0) -> Tensor:
        """Update the flow and move the walkers. Returns the flow's mismatch, from 0 to 1."""
        count = len(self.walkers)
        draws, _ = self.push(self.flow.base.sample(count, self.generator))
        draw_log_prob, target_score = value_and_gradient(self.target, draws)

        points = torch.cat([draws.detach(), self.walkers]).requires_grad_()
        log_prob = torch.cat([draw_log_prob, self.walker_log_prob])
        log_q = self.log_q(points)
        log_weight = log_prob / temperature - log_q.detach()
        log_weight += self.rare_states.bias(points.detach(), log_weight[:count])

        surplus = excess(log_weight)
        factors = FORWARD_KL_WEIGHT * forward_kl_factors(surplus)
        self.optimizer.zero_grad()
        log_q.backward(factors)
        # The same backward pass gave grad log q at each point, times that point's factor.
        assert points.grad is not None
        flow_score = (points.grad / factors[:, None].to(points.dtype))[:count]
        draws.backward(reverse_kl_forces(flow_score, target_score / temperature, draw_log_prob))
        self.optimizer.step(learning_rate)

        self._move_walkers(Weighted(points.detach(), log_prob, log_weight), temperature)
        self.steps += 1
        return surplus.square().mean()

    def _move_walkers(self, pool: Weighted, temperature: float) -> None:
        """Offer each walker one of the draws, with weights from before the flow's update."""
        count = len(self.walkers)
        walkers, draws = pool.take(slice(count, None)), pool.take(slice(count))
        walkers, _ = independence_moves("imh", walkers, draws, 1, self.generator)
        self.walkers, self.walker_log_prob = walkers.points, walkers.log_prob
        if self.steps % STEPS_PER_LOCAL_MOVE == 0:
            kernel = replace(
                self.moves.kernel,
                target=pullback(tempered(self.target, temperature), self.moves.preconditioner),
                step_size=self.moves.kernel.step_size * temperature**0.5,
            )
            self.walkers, log_prob = replace(self.moves, kernel=kernel).move(
                self.walkers, 1, self.generator
            )
            self.walker_log_prob = temperature * log_prob
