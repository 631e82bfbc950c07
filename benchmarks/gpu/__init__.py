"""The workloads, checked against float64 and timed on the default device."""
