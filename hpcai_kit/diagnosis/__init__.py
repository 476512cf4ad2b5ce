"""`hk.diagnose`: why a job is slow, from its run folder or an nvidia-smi log. It needs no torch."""
