"""`hk.bench`: the speed and energy of one workload, and fair comparisons between systems."""
