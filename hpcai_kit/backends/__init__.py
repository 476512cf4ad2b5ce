"""`hk.compare_backends`: the time of collectives by message size."""
