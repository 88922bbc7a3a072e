"""`bench --memory`: one step in a memory budget, beside the same step resident and under other offloaders."""
