"""What runs a plan: pools, the ordered map, the memory budget, spill files and metrics."""
