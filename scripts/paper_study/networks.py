"""The study's flows, from normflows, and its small GAN."""

import normflows as nf
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus

GAN_STEPS, GAN_BATCH = 2000, 128


def real_nvp(dim: int, scale: float | torch.Tensor = 1.0) -> nf.NormalizingFlow:
    """Four affine couplings, between even and odd coordinates, and a last scale."""

    def coupling(layer: int) -> nf.flows.Flow:
        sizes = [dim, 2 * dim, dim]
        shift = nf.nets.MLP(sizes, leaky=0.1, init_zeros=True)
        log_scale = nf.nets.MLP(sizes, 0.1, 1.0, "tanh", output_scale=1.0, init_zeros=True)
        return nf.flows.MaskedAffineFlow(
            (torch.arange(dim) % 2 == layer % 2).float(), shift, log_scale
        )

    last = nf.flows.AffineConstFlow(dim)
    last.s.data += torch.as_tensor(scale).log()
    base = nf.distributions.DiagGaussian(dim, trainable=False)
    return nf.NormalizingFlow(base, [*map(coupling, range(4)), last])


def autoregressive(dim: int) -> nf.NormalizingFlow:
    layer = nf.flows.MaskedAffineAutoregressive(dim, 2 * dim, num_blocks=1)
    nn.init.zeros_(layer.autoregressive_net.final_layer.weight)
    base = nf.distributions.DiagGaussian(dim, trainable=False)
    return nf.NormalizingFlow(base, [layer, nf.flows.AffineConstFlow(dim)])


def digits_gan(dim: int) -> tuple[nn.Module, nn.Module]:
    """A generator and discriminator for scikit-learn's 8x8 digits. The paper used other images."""
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    generator = nn.Sequential(nn.Linear(dim, 128), nn.SiLU(), nn.Linear(128, 64), nn.Tanh())
    discriminator = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 1))
    optimizers = [
        torch.optim.Adam(n.parameters(), 2e-3, (0.5, 0.99)) for n in (generator, discriminator)
    ]
    for _ in range(GAN_STEPS):
        real = images[torch.randint(len(images), (GAN_BATCH,))]
        fake = generator(torch.randn(GAN_BATCH, dim))
        optimizers[1].zero_grad()
        (softplus(-discriminator(real)) + softplus(discriminator(fake.detach()))).mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        softplus(-discriminator(fake)).mean().backward()
        optimizers[0].step()
    return generator.requires_grad_(False), discriminator.requires_grad_(False)
