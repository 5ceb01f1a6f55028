"""The reference values of systems/german_credit, from NumPyro's NUTS. It shares no code with ours.

Usage, with numpyro installed: python scripts/german_credit_nuts.py german.data-numeric
"""

import sys

import jax
import numpy as np
import numpyro
from numpyro import diagnostics, distributions, infer


def model(features: jax.Array, classes: jax.Array) -> None:
    count = features.shape[1]
    tau = numpyro.sample("tau", distributions.Gamma(0.5, 0.5))
    local = numpyro.sample("lambda", distributions.Gamma(0.5, 0.5).expand([count]))
    beta = numpyro.sample("beta", distributions.Normal().expand([count]))
    weights = numpyro.deterministic("weights", tau * local * beta)
    numpyro.sample("classes", distributions.Bernoulli(logits=features @ weights), obs=classes)


def main() -> None:
    numpyro.enable_x64()
    table = np.loadtxt(sys.argv[1])
    raw = table[:, :-1]
    features = np.column_stack([2 * (raw - raw.min(0)) / np.ptp(raw, 0) - 1, np.ones(len(raw))])
    nuts = infer.NUTS(model, target_accept_prob=0.95)
    run = infer.MCMC(
        nuts,
        num_warmup=1000,
        num_samples=3000,
        num_chains=4,
        chain_method="sequential",
        progress_bar=False,
    )
    run.run(jax.random.key(0), features, table[:, -1] == 2, extra_fields=["diverging"])
    draws = run.get_samples(group_by_chain=True)
    series = {f"weight.{j}": draws["weights"][..., j] for j in range(features.shape[1])}
    divergent = int(run.get_extra_fields()["diverging"].sum())
    print(
        f"method: NumPyro {numpyro.__version__} NUTS, 4 chains of 3000 draws, {divergent} divergent"
    )
    print("values:  # [value, standard error]")
    for name, values in (series | {"log_tau": np.log(draws["tau"])}).items():
        error = values.std() / np.sqrt(diagnostics.effective_sample_size(np.asarray(values)))
        print(f"  {name}: [{values.mean():.4f}, {error:.4f}]")


if __name__ == "__main__":
    main()
