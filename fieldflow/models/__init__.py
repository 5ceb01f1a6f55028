"""Users' own densities, and the targets of Grenioux et al. 2023."""

from fieldflow.registry import Domain

DOMAIN = Domain(
    kinds={
        "python": ".density:Density",
        "gaussian": ".paper:Gaussian",
        "funnel": ".paper:Funnel",
        "mixture": ".paper:GaussianMixture",
        "banana": ".paper:Banana",
        "sparse_logistic": ".logistic:SparseLogistic",
    },
    layers={"funnel": ".funnel_map:FunnelMap"},
)
