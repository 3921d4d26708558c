"""One batched ODE solver. It knows nothing of optimization."""
