"""CPU and memory cost of Turnwright, as ratios to other gateways in the same run."""
