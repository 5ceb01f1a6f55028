"""Scalar phi^4 fields on a chain or a periodic lattice."""

from fieldflow.registry import Domain

DOMAIN = Domain(
    kinds={"phi4_chain": ".chain:Phi4Chain", "phi4": ".periodic:Phi4"},
    layers={
        "band": ".layers.band:Band",
        "basis": ".layers.basis:Basis",
        "checkerboard_coupling": ".layers.coupling:CheckerboardCoupling",
        "coupled_band": ".layers.band:CoupledBand",
        "dense_coupling": ".layers.coupling:DenseCoupling",
        "profile": ".layers.spectrum:Profile",
        "spread": ".layers.spectrum:Spread",
        "zero_mode": ".layers.zero_mode:ZeroMode",
    },
    sections={"effective_potential": ".potential:EffectivePotential"},
    files=".products:write_curves",
    reweighting=".reweighting:REWEIGHTING",
    pictures=".pictures:pictures",
    libraries=("numba",),
)
