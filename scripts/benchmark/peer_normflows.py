"""A convolutional RealNVP from normflows, trained by reverse KL as in its docs."""

import itertools
import time

import normflows as nf
import torch
from torch import Tensor, nn

import fieldflow as ff


def convolutional_realnvp(side: int, layers: int = 4, channels: int = 8) -> nf.NormalizingFlow:
    """Checkerboard affine couplings with 3x3 circular convolutions (Albergo et al. 2019)."""

    def network() -> nn.Module:
        convolutions = [
            nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="circular")
            for inputs, outputs in itertools.pairwise([1, channels, channels, 1])
        ]
        nn.init.zeros_(convolutions[-1].weight)
        nn.init.zeros_(convolutions[-1].bias)
        return nn.Sequential(*(part for c in convolutions for part in (c, nn.Tanh())))

    board = ((torch.arange(side)[:, None] + torch.arange(side)) % 2).float()[None]
    couplings = [
        nf.flows.MaskedAffineFlow(board if layer % 2 else 1 - board, network(), network())
        for layer in range(layers)
    ]
    return nf.NormalizingFlow(nf.distributions.DiagGaussian((1, side, side)), couplings)


def ess_and_rate(system: ff.Phi4, seconds: float, draws: int) -> tuple[float, float]:
    """After that much training. The rate is in draws a second, at the best batch size."""
    torch.manual_seed(0)
    model = convolutional_realnvp(system.shape[0])
    model.q0.log_scale.data.fill_(-1.0)  # start at the field's scale, as fieldflow does

    def log_weights(count: int) -> Tensor:
        fields, log_q = model.sample(count)
        return system.log_prob(fields.flatten(1)) - log_q

    optimizer = torch.optim.Adam(model.parameters())
    started = time.monotonic()
    while (done := (time.monotonic() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - done)
        optimizer.zero_grad()
        (-log_weights(64).mean()).backward()
        optimizer.step()

    rates, weights = [], []
    with torch.no_grad():
        for batch in (128, 512, 2048):
            started, repeats = time.monotonic(), draws // 3 // batch
            weights += [log_weights(batch) for _ in range(repeats)]
            rates.append(repeats * batch / (time.monotonic() - started))
    shares = torch.cat(weights).softmax(0)
    return 1 / (len(shares) * shares.square().sum().item()), max(rates)
