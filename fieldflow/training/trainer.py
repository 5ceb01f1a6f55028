"""One step of adaptive flow-MCMC (Gabrie, Rotskoff and Vanden-Eijnden 2022)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fieldflow.core.flow import Flow
from fieldflow.core.ranks import ALONE, Ranks
from fieldflow.core.snapshots import names
from fieldflow.core.speedups import EAGER, Speedups, compiled
from fieldflow.core.system import System
from fieldflow.core.target import CountedTarget, flattened, pullback, value_and_gradient
from fieldflow.kernels.compositions import PulledBack
from fieldflow.kernels.independence import independence_moves
from fieldflow.kernels.proposals import Weighted
from fieldflow.training.objective import excess, forward_kl_factors, reverse_kl_forces
from fieldflow.training.optimizer import GuardedAdam, flat
from fieldflow.training.rare_states import RareStates

STEPS_PER_LOCAL_MOVE = 8
# The forward gradient is the noisier one. What it alone sees, Adam rescales whatever the weight.
FORWARD_KL_WEIGHT = 0.2


class Trainer:
    """A flow and the persistent walkers that it learns from. A step never waits for the device."""

    sharded = ("walkers", "walker_log_prob")
    saved = names(*sharded, "flow", "optimizer", "rare_states", "generator", "steps", "evaluations")

    def __init__(
        self,
        system: System,
        flow: Flow,
        walkers: Tensor,
        kernel: PulledBack,
        rare_states: RareStates,
        generator: torch.Generator,
        speedups: Speedups = EAGER,
        ranks: Ranks = ALONE,
    ) -> None:
        self.flow, self.kernel, self.generator, self.ranks = flow, kernel, generator, ranks
        self.rare_states, self.walkers = rare_states, walkers
        self.walker_log_prob = system.log_prob(self.walkers)
        self.optimizer = GuardedAdam(flow)
        self.differentiable = system.ensemble.has_gradient()
        self.steps, self.evaluations = 0, ranks.size * len(self.walkers)

        self.target = compiled(system.log_prob, speedups.compiling)
        compiles_flow = speedups.compiling and system.recipe.compiles
        self.push = compiled(flow.forward, compiles_flow)
        self.log_q = compiled(flow.log_prob, compiles_flow)
        self.gradient = speedups.replayed(self._gradient)
        self.walker_target = speedups.target(system.log_prob)

    def restored(self) -> None:
        self.optimizer.attach(self.flow)

    def step(self, learning_rate: float, temperature: float = 1.0) -> Tensor:
        """Update the flow and move the walkers. Returns the flow's mismatch, from 0 to 1."""
        gradient, pool, self.rare_states.log_mass = self.gradient(
            self.flow.base.sample(len(self.walkers), self.generator),
            self.walkers,
            self.walker_log_prob,
            self.rare_states.log_mass,
            self.walkers.new_full((), temperature),
        )
        gradient = self.ranks.mean(gradient)
        self.optimizer.step(gradient[:-1], learning_rate)
        self.evaluations += self.ranks.size * len(self.walkers)
        self._move_walkers(pool, temperature)
        self.steps += 1
        return gradient[-1]

    def replace_last(self, walkers: Tensor, log_prob: Tensor) -> None:
        self.walkers = torch.cat([self.walkers[: -len(walkers)], walkers])
        self.walker_log_prob = torch.cat([self.walker_log_prob[: -len(walkers)], log_prob])

    @torch.enable_grad()
    def _gradient(
        self,
        latent: Tensor,
        walkers: Tensor,
        walker_log_prob: Tensor,
        log_mass: Tensor,
        temperature: Tensor,
    ) -> tuple[Tensor, Weighted, Tensor]:
        """The flat gradient with the mismatch appended, the draws and walkers, and `log_mass`."""
        count, weights = len(walkers), self.optimizer.parameters
        draws, _ = self.push(latent)
        if self.differentiable:
            draw_log_prob, target_score = value_and_gradient(self.target, draws)
        else:
            draw_log_prob = self.target(draws.detach())

        points = torch.cat([draws.detach(), walkers]).requires_grad_()
        log_prob = torch.cat([draw_log_prob, walker_log_prob])
        log_q = self.log_q(points)
        log_weight = log_prob / temperature - log_q.detach()
        bias, log_mass = self.rare_states.bias(points.detach(), log_weight[:count], log_mass)
        surplus = excess(log_weight + bias)

        factors = FORWARD_KL_WEIGHT * forward_kl_factors(surplus)
        # The same backward pass gives grad log q at each point, times that point's factor.
        scores, *forward = _gradients(log_q, [points, *weights], factors)
        gradient = flat(forward)
        if self.differentiable and draws.requires_grad:
            flow_score = (scores / factors[:, None].to(points.dtype))[:count]
            forces = reverse_kl_forces(flow_score, target_score / temperature, draw_log_prob)
            gradient = gradient + flat(_gradients(draws, weights, forces))
        mismatch = surplus.square().mean().to(gradient.dtype)
        pool = Weighted(points.detach(), log_prob, log_weight + bias)
        return torch.cat([gradient, mismatch[None]]), pool, log_mass

    def _move_walkers(self, pool: Weighted, temperature: float) -> None:
        """Offer each walker one of the draws, with weights from before the flow's update."""
        count = len(self.walkers)
        walkers, draws = pool.take(slice(count, None)), pool.take(slice(count))
        walkers, _ = independence_moves("imh", walkers, draws, 1, self.generator)
        self.walkers, self.walker_log_prob = walkers.points, walkers.log_prob
        if self.steps % STEPS_PER_LOCAL_MOVE == 0:
            target = CountedTarget(self.walker_target)
            hot = pullback(flattened(target, temperature), self.kernel.coordinates)
            kernel = replace(self.kernel, inner=self.kernel.inner.heated(hot, temperature))
            self.walkers, log_prob = kernel.moved(self.walkers, 1, self.generator)
            self.walker_log_prob = temperature * log_prob
            self.evaluations += self.ranks.size * target.evaluations


def _gradients(outputs: Tensor, inputs: Sequence[Tensor], factors: Tensor) -> Sequence[Tensor]:
    """As a scalar: given factors of its own, torch would import SymPy to check their shape."""
    return torch.autograd.grad((outputs * factors).sum(), inputs, materialize_grads=True)
