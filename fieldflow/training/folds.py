"""Teaching the flow the folds that a search finds."""

import math

import torch

from fieldflow.core.snapshots import names
from fieldflow.kernels.search import FoldSearch
from fieldflow.training.trainer import Trainer

SLOTS, SWEEPS_PER_SLOT = 256, 4
STEPS_PER_SWEEP = 2  # the search then takes about a third of the time
# Folds are learned no faster than they are found. With no budget, training waits for this many
# round trips of each replica, or else for this many sweeps.
ENOUGH_TRIPS, LONGEST_WAIT = 6, 4000


class Folds:
    """A search, with a memory of its coldest points. A fold is then taught after it has melted."""

    saved = names("search", "points", "log_prob")

    def __init__(self, search: FoldSearch) -> None:
        self.search = search
        self.points, self.log_prob = (
            field.new_zeros(SLOTS, *field[:, 0].shape) for field in search.state[:2]
        )

    @property
    def is_waiting(self) -> bool:
        return self.search.sweeps < LONGEST_WAIT and self.search.state.round_trips < ENOUGH_TRIPS

    def teach(self, trainer: Trainer, temperature: float) -> None:
        """Search on, and put remembered points in the place of half of the trainer's walkers.

        The first half started in every mode, and stay. While training is hot, all of them do.
        """
        generator = trainer.generator
        if trainer.steps % STEPS_PER_SWEEP == 0 or not self.search.sweeps:
            slot = self.search.sweeps // SWEEPS_PER_SLOT % SLOTS
            self.points[slot], self.log_prob[slot] = self.search.sweep(generator)
        if temperature == 1:
            slots = min(SLOTS, math.ceil(self.search.sweeps / SWEEPS_PER_SLOT))
            known, count = slots * self.points.shape[1], len(trainer.walkers) // 2
            chosen = torch.randint(known, (count,), generator=generator, device=generator.device)
            trainer.replace_last(self.points.flatten(0, 1)[chosen], self.log_prob.flatten()[chosen])
