"""`hk.compare_gradients`: a parallel backward pass against one process's, and why they differ."""
