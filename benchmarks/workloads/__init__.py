"""The accelerator workloads, by name."""

from benchmarks.workloads import categorical, explain, fitting, gaussian, layer

WORKLOADS = (
    categorical.WORKLOADS
    | layer.WORKLOADS
    | gaussian.WORKLOADS
    | fitting.WORKLOADS
    | explain.WORKLOADS
)
