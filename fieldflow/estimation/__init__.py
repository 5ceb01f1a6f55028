"""Error bars, free energies and the checks that withhold them."""
