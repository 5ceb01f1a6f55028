"""Running a user's function on the device on which it works."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fieldflow.core.runtime import CPU, ran_out_of_memory


class Portable:
    """A function of one tensor that takes it from any device, and gives its result back there.

    A function that holds tensors, or that calls NumPy, works on one device only. Its argument
    travels there, and gradients travel back. A network is copied to the argument's device instead.
    """

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function = function
        self.places: dict[torch.device, torch.device] = {}  # by the argument's device
        self.networks: dict[torch.device, nn.Module] = {}

    def __call__(self, rows: Tensor) -> Tensor:
        place = self.places.get(rows.device, rows.device)
        try:
            return self._on(place, rows)
        except Exception as error:
            if ran_out_of_memory(error) or (place == CPU and not _names_a_gpu(error)):
                raise
            first = error
        other = torch.device("cuda") if place == CPU else CPU
        try:
            values = self._on(other, rows)
        except Exception as error:
            raise (first if _names_a_gpu(error) else error) from None
        self.places[rows.device] = other
        return values

    def _on(self, place: torch.device, rows: Tensor) -> Tensor:
        function = self.function
        if isinstance(function, nn.Module) and place != CPU:
            if place not in self.networks:
                self.networks[place] = copy.deepcopy(function).to(place)
            function = self.networks[place]
        # A copy, so that a function that works in place cannot change the chains.
        return torch.as_tensor(function(rows.to(place, copy=True)), device=rows.device)


def _names_a_gpu(error: Exception) -> bool:
    return "cuda" in str(error).lower() and torch.cuda.is_available()
