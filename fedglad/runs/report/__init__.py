"""What a run shows its reader: report.html, the comparison of runs, and TensorBoard."""
