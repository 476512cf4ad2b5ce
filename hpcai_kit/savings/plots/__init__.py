"""`hk.plot_savings` and `hk.plot_scaling`."""
