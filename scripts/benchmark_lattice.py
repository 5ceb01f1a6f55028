"""Flow quality for a fixed training time, and effective draws a second beside normflows.

Run it on an idle machine. It takes about fifteen minutes and prints Markdown tables.
"""

import argparse
import itertools
import time

import normflows as nf
import torch
from torch import Tensor, nn

import fieldflow as ff

CHAINS = [(64, 0.0), (64, 0.01), (256, 0.05), (256, -1.0), (1024, 0.0), (1024, 0.1)]
DRAWS = 100_000


def critical_lattice(side: int) -> ff.Phi4:
    lam = {8: 6.008, 14: 5.113}[side]
    return ff.Phi4(shape=(side, side), convention="albergo", m2=-4, lam=lam)


def measure(label: str, system: ff.System, seconds: float, seed: int) -> float:
    """Print one row, and return the effective draws a second of a whole call to neural_is."""
    flow = ff.train(system, seconds=seconds, seed=seed, device="cpu")
    draws = ff.neural_is(system, flow, draws=DRAWS, seed=seed)
    chains = ff.flow_mcmc(system, flow, draws=DRAWS, seed=seed)
    rate = draws.ess * DRAWS / draws.seconds
    print(
        f"| {label} | {seconds:g} s | {draws.ess:.3f} | {chains.acceptance:.3f} | {rate:,.0f} "
        f"| {DRAWS / chains.seconds:,.0f} |",
        flush=True,
    )
    return rate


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


def measure_normflows(system: ff.Phi4, seconds: float, seed: int) -> tuple[float, float]:
    """ESS and draws a second, at its best batch size, after reverse-KL training as in its docs."""
    torch.manual_seed(seed)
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
            started, repeats = time.monotonic(), DRAWS // 3 // batch
            weights += [log_weights(batch) for _ in range(repeats)]
            rates.append(repeats * batch / (time.monotonic() - started))
    shares = torch.cat(weights).softmax(0)
    return 1 / (len(shares) * shares.square().sum().item()), max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| System | Training | ESS | Acceptance | Effective draws/s | Flow-MCMC draws/s |")
    print("|---|---|---|---|---|---|")
    for sites, b in CHAINS:
        measure(f"Chain, {sites} sites, b = {b:g}", ff.Phi4Chain(sites=sites, b=b), 40, seed)
    measure("8x8", critical_lattice(8), 120, seed)
    ours = measure("14x14", critical_lattice(14), 120, seed)
    ess, rate = measure_normflows(critical_lattice(14), 120, seed)
    print(f"| 14x14, normflows RealNVP | 120 s | {ess:.1g} | | {ess * rate:.2g} | |")
    print(f"\nEffective draws a second on 14x14, over normflows: {ours / (ess * rate):.0f} times")


if __name__ == "__main__":
    main()
