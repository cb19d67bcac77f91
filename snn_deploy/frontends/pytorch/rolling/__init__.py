"""Roll the unrolled time loop of a traced program back into one layer for each T copies."""
