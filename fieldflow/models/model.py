"""A density on plain coordinates: what users' own targets and the paper's share."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from fieldflow.core.ensemble import Ensemble, Space
from fieldflow.core.errors import Outdated
from fieldflow.core.flow import Bijection, Flow
from fieldflow.core.observables import Observables, means_of
from fieldflow.core.options import Whole
from fieldflow.core.runtime import CPU, random_stream
from fieldflow.core.system import Definition, Explorer, FlowRecipe, Kernels, System
from fieldflow.core.target import Target
from fieldflow.flows.affine import Rescale, Whitening
from fieldflow.flows.generic import AffineCouplings, Marginals, Mixture, Product, Torus
from fieldflow.flows.normal import StandardNormal
from fieldflow.kernels.walkers import FILL_EVERY_MODE, settling_kernel
from fieldflow.models.nested import Nested
from fieldflow.models.search import Modes, Search, distinct
from fieldflow.models.states import StateSearch
from fieldflow.models.survey import WALKERS, Survey, refined

MOST_DIMENSIONS, MOST_RECORDED, MOST_REPORTED = 1024, 256, 10
MOST_MODES_IN_A_FLOW = 32
MOST_LEFT_OUT = 0.01  # of the weight, in the other modes. Beyond it the flow is a product
WELLS = 8  # Gaussians for each of a product's coordinates
COVERAGE_WALKERS = 2048  # a general flow misses thin tails, not only whole modes
MOST_STATE_ROWS = 32

Dimension = Annotated[Whole, Field(ge=1, le=MOST_DIMENSIONS)]


class Model(Definition):
    """It finds its own modes, on first use and whatever the seed of the run."""

    size: Dimension = Field(alias="dim")

    has_unknown_modes: ClassVar[bool] = True

    @abstractmethod
    def summary(self) -> str: ...

    def log_density(self, points: Tensor) -> Tensor:
        raise NotImplementedError

    def build(self) -> System:
        return System(
            self,
            Ensemble(Space((self.size,)), (lambda x: -self.log_density(x),), traceable=False),
            Explorer(self.starting_points, walkers=COVERAGE_WALKERS),
            # A narrow mode far from zero is beyond float32.
            FlowRecipe(self.build_flow, precision="float64", walkers=128),
            self.measured(),
            kernels=Kernels(self.preconditioner),
        )

    def measured(self) -> Observables:
        """The first coordinates, and the log density."""
        names = [f"x.{index}" for index in range(min(self.size, MOST_RECORDED))]

        def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
            x, log_jacobian = self.system.space(points)
            own = log_prob if log_jacobian is None else log_prob - log_jacobian
            rows = x[:, : len(names)].to(points).T.clone()
            return dict(zip(names, rows, strict=True)) | {"log_prob": own}

        return Observables(measure, means_of(*names[:MOST_REPORTED]), means_of(*names, "log_prob"))

    def guesses(self) -> Tensor | None:
        """Points from which to climb."""
        return None

    def twins(self, peaks: Tensor) -> Tensor | None:
        """Points at which these peaks must come again, or None if they are too many."""
        return peaks[:0]

    def divergence(self, modes: Modes) -> str | None:
        """Why the integral is infinite, if a search from these modes shows that."""
        return None

    @cached_property
    def _surveys(self) -> list[Survey]:
        return []

    @property
    def survey(self) -> Survey:
        return self._survey(self.log_prob)

    def starting_points(self, target: Target, count: int, generator: torch.Generator) -> Tensor:
        survey = self._survey(target)
        pool = survey.walkers.to(generator.device)
        walkers, modes = pool.shape[:2]
        index = torch.arange(count, device=pool.device)
        shuffled = torch.randperm(walkers, generator=generator, device=pool.device)
        mode = index % modes if count >= modes else index * modes // count
        if count >= COVERAGE_WALKERS:  # light modes must not thin out the heavy ones' walkers
            shares = survey.modes.log_masses.softmax(0).to(pool.device)
            rest = mode[count // 2 :]
            rest.copy_(torch.multinomial(shares, len(rest), True, generator=generator))
        points = pool[shuffled[index // modes % walkers], mode]
        if count < FILL_EVERY_MODE:
            return points
        early, late = points.tensor_split([FILL_EVERY_MODE - len(self._state_rows)])
        return torch.cat([early, self._state_rows.to(points), late])[:count]

    def preconditioner(self) -> Bijection:
        return self._whitening()

    def _whitening(self) -> Whitening:
        """By the mean of the modes' precisions, so that no mode is too narrow for a step."""
        modes = self.survey.modes
        roots = modes.matrices.inverse().mT.flatten(0, 1) / len(modes) ** 0.5
        triangle = torch.linalg.qr(roots).R
        triangle = triangle * triangle.diag().sign()[:, None]
        return Whitening.of(modes.centres.mean(0), triangle.inverse().T)

    def build_flow(self, points: Tensor) -> Flow:
        flow = self._flow_for_modes(points)
        flow.register_load_state_dict_pre_hook(_require_same_modes)
        return flow

    def _flow_for_modes(self, points: Tensor) -> Flow:
        """RealNVP and a spline for each coordinate, in the units of each mode."""
        modes, whitening = self.survey.modes[:MOST_MODES_IN_A_FLOW], self._whitening()
        layers, hidden = 6, min(128, 32 + 2 * self.size)
        left_out = self.survey.modes.log_masses.softmax(0)[len(modes) :].sum()
        if self.survey.countless or left_out > MOST_LEFT_OUT:
            widths = Rescale.of(modes.matrices.norm(dim=1).median(0).values, modes.centres.mean(0))
            base = Product(self.size, WELLS).match(widths.inverse(points.cpu().double())[0])
            return Flow(base, [AffineCouplings(self.size, layers - 2, hidden), widths])
        if len(modes) == 1:
            shapes = [AffineCouplings(self.size, layers, hidden), Marginals(self.size), whitening]
            return Flow(StandardNormal(self.size), shapes)
        centres, _ = whitening.inverse(modes.centres)
        matrices = modes.matrices @ whitening.inverse_matrix
        mixture = Mixture(self.size, len(modes), layers - 2, hidden)
        return Flow(mixture.match(centres, matrices, modes.log_masses), [whitening])

    def in_state(self, index: int, points: Tensor) -> Tensor:
        """For a search, whose points may be too far out for the user's function."""
        return self.system.states.contain(points)[:, index]

    def caveats(self) -> list[str]:
        if not self.has_unknown_modes:
            return []
        if self.survey.countless:
            return [
                "the density has too many modes to list. The results cover those that combine the "
                "values which a search found for each coordinate"
            ]
        count = len(self.survey.modes)
        modes = "modes" if self.survey.in_pieces else f"{count} mode{'s' * (count > 1)}"
        return [
            f"the results cover the {modes} that a search found. If you know of a narrow one far "
            "away, give it under starting_points"
        ]

    def describe(self) -> dict[str, str]:
        return {"system": f"{self.summary()}, in {self.size} dimensions"}

    def _survey(self, target: Target) -> Survey:
        """Always on the CPU: its batches are small, and every device must find the same modes."""
        if not self._surveys:
            generator, guesses = random_stream(0, "survey", CPU), self.guesses()
            search = Search(target, self.size, self.system.ensemble.has_gradient(), generator)
            modes = search.modes(guesses, self.has_unknown_modes)
            if flaw := self.divergence(modes):  # walkers would run off, and no count of modes holds
                top = modes[[int(target(modes.centres).argmax())]]
                self._surveys.append(Survey(top, top.centres[None], flaw))
            else:
                countless = False
                if self.has_unknown_modes:
                    mixer = replace(search, generator=random_stream(0, "recombination", CPU))
                    modes, countless = mixer.recombined(modes, MOST_MODES_IN_A_FLOW)
                if (twins := self.twins(modes.peaks)) is not None:
                    modes = search.extended(modes, twins)
                confined = False
                if self.has_unknown_modes:
                    stream = random_stream(0, "hidden modes", CPU)
                    nested = Nested(replace(search, generator=stream))
                    modes = nested.added_to(self._with_states_modes(modes, nested.search))
                    confined = len(modes) <= MOST_MODES_IN_A_FLOW and nested.any_among(modes)
                survey = refined(modes, search, confined)
                self._surveys.append(survey._replace(in_pieces=twins is None, countless=countless))
        return self._surveys[0]

    def _with_states_modes(self, modes: Modes, search: Search) -> Modes:
        """With any that are hidden in named states, however light they are."""
        for state in self._state_searches(search):
            if len(hidden := state.hidden_modes(modes)):
                if (twins := self.twins(hidden.peaks)) is not None:
                    hidden = search.extended(hidden, twins)
                modes = distinct(modes + hidden, negligible=math.inf)
        return modes

    def _state_searches(self, search: Search) -> list[StateSearch]:
        guesses = self.guesses()
        guesses = torch.empty(0, self.size) if guesses is None else guesses
        guesses = guesses.to(search.generator.device, torch.float64)
        states = range(len(self.system.states.names))
        return [StateSearch(search, partial(self.in_state, index), guesses) for index in states]

    @cached_property
    @torch.no_grad()
    def _state_rows(self) -> Tensor:
        """Starting points in the states that are only the tail of a mode, and so have no others."""
        modes, walkers, flaw, *_ = self.survey
        pool = walkers.flatten(0, 1)
        if flaw or not self.system.states.names:
            return pool[:0]
        generator = random_stream(0, "tails", pool.device)
        search = Search(self.log_prob, self.size, self.system.ensemble.has_gradient(), generator)
        heights = self.log_prob(pool).view(walkers.shape[:2])
        resting, tails = [pool[:0]], [pool[:0]]
        for state in self._state_searches(search):
            inside = state.contains(pool)
            held = inside.view_as(heights).all(0).any() and len(modes) <= MOST_STATE_ROWS
            if not inside.any():
                tails.append(state.tail_point(modes, heights.median(0).values.min()))
            elif not held:
                resting.append(pool[inside][:1])
        if len(rows := torch.cat(tails)):
            # A walker that is stranded out there would pass for weight that the flow has missed.
            kernel = settling_kernel(self.log_prob, self._whitening(), search.differentiable)
            ends = kernel.settled(torch.cat([rows, pool[:WALKERS]]), generator)[1][: len(rows)]
            rows = rows[self.log_prob(ends) > heights.min() - 5]
        return torch.cat([rows, *resting])[:MOST_STATE_ROWS]


def _require_same_modes(flow: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A checkpoint is loaded into a new flow, whose layers depend on the number of modes."""
    own = flow.state_dict().get("base.logits", torch.zeros(1))
    stored = weights.get(f"{prefix}base.logits", torch.zeros(1))
    was_torus = f"{prefix}base.directions" in weights
    if own.shape != stored.shape or isinstance(flow.base, Torus) != was_torus:
        raise Outdated("the search now finds other modes than the stored flow was built for")
