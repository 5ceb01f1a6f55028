"""Bayesian logistic regression with a sparsity prior."""

import math
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import logsigmoid

from fieldflow.core.observables import Observables, means_of
from fieldflow.core.options import File
from fieldflow.flows.normal import standard_log_prob
from fieldflow.models.model import MOST_DIMENSIONS, Model
from fieldflow.models.tables import read_table


class SparseLogistic(Model):
    """The weights are tau lambda_j beta_j, with beta_j normal and the others Gamma(1/2, 1/2).

    `data` has one row for each case: its features, then one of two classes. Features are scaled to
    [-1, 1] and an intercept comes last. Points are (beta, ln lambda, ln tau).
    """

    kind: Literal["sparse_logistic"] = "sparse_logistic"
    data: File
    size: int = Field(default=0, alias="dim", exclude=True)

    has_unknown_modes: ClassVar[bool] = False

    @model_validator(mode="after")
    def _load(self) -> Self:
        vars(self)["size"] = 2 * self.signed_features.shape[1] + 1  # the model is frozen
        if self.size > MOST_DIMENSIONS:
            raise ValueError(f"data: it has more than {MOST_DIMENSIONS // 2 - 2} features")
        return self

    @cached_property
    def signed_features(self) -> Tensor:
        """Times +1 for the larger class and -1 for the smaller."""
        table = read_table(self.data, "data")
        features, classes = table[:, :-1], np.unique(table[:, -1])
        if len(classes) != 2:
            raise ValueError(f"data: the last column holds {len(classes)} classes, and needs two")
        low, span = features.min(0), np.ptp(features, 0)
        if (constant := np.flatnonzero(span == 0)).size:
            raise ValueError(f"data: column {constant[0] + 1} is constant. Drop it")
        scaled = np.column_stack([2 * (features - low) / span - 1, np.ones(len(table))])
        return torch.tensor(scaled * np.where(table[:, -1:] == classes[1], 1, -1))

    def weights(self, points: Tensor) -> Tensor:
        beta, log_local = points[:, :-1].chunk(2, 1)
        return beta * (log_local + points[:, -1:]).exp()

    def log_density(self, points: Tensor) -> Tensor:
        beta, log_scales = points.tensor_split([self.size // 2], 1)
        gamma = (log_scales - log_scales.exp() - math.log(2 * math.pi)) / 2
        fit = logsigmoid(self.weights(points) @ self.signed_features.to(points).T)
        total = standard_log_prob(beta) + (gamma.sum(1) + fit.sum(1, dtype=torch.float64))
        return total.nan_to_num(-math.inf, -math.inf, -math.inf)

    def guesses(self) -> Tensor:
        return torch.zeros(1, self.size)

    def measured(self) -> Observables:
        names = [f"weight.{index}" for index in range(self.size // 2)]

        def measure(points: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
            weights = dict(zip(names, self.weights(points).T, strict=True))
            return weights | {"log_tau": points[:, -1].clone(), "log_prob": log_prob}

        return Observables(measure, means_of(*names, "log_tau"), means_of("log_prob"))

    def input_files(self) -> list[Path]:
        return [self.data, *super().input_files()]

    def summary(self) -> str:
        cases, weights = self.signed_features.shape
        return f"sparse logistic regression on {cases:,} cases of {weights - 1} features"
