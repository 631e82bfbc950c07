"""The accelerator benchmarks, at sizes that a CPU can run."""

import jax
import numpy as np
import pytest

from benchmarks.gpu.measurement import Measurement
from benchmarks.gpu.report import print_report
from benchmarks.gpu.table import WorkloadRow
from benchmarks.h100.sass import count_thread_instructions
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.workload import BACKENDS

DIVISOR = 256
# Workloads that differ only in their sizes share their code, so the last of each kind suffices.
NAMES_BY_KIND = {tuple(name.split("-")[:2]): name for name in WORKLOADS}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES_BY_KIND.values())
def test_contenders_return_the_shapes_of_the_reference(name):
    workload = WORKLOADS[name]
    specs = workload.get_input_specs(DIVISOR)
    with jax.numpy_rank_promotion("allow"):
        with jax.enable_x64():
            expected = jax.tree.leaves(jax.eval_shape(workload.compute_reference, *specs))
        assert all(x.dtype == np.float64 for x in expected)
        for contender in "xla", *workload.jax_peers:
            outputs = jax.tree.leaves(workload.trace_contender(contender, specs).out_info)
            assert [x.shape for x in outputs] == [x.shape for x in expected]


def test_gpu_report_checks_a_workload_against_float64(capsys):
    assert print_report(["log-normalizer"], BACKENDS, DIVISOR, torch_timeout=None)
    assert "| log-normalizer-bf16-128256 |" in capsys.readouterr().out


@pytest.mark.parametrize("value", [1.1, np.nan])
def test_gpu_report_fails_a_backend_with_a_wrong_gradient(value):
    reference = [np.ones(()), np.ones(3)]
    measurements = {"xla": Measurement(1e-3, samples=[np.ones(()), np.full(3, value)])}
    row = WorkloadRow("entropy-bf16-128256", reference, measurements)
    assert row.has_failed
    assert "**error" in row.format(floor_seconds=1e-3)


LOOP_LISTING = """
        /*0000*/  {initialization} ;
.L_x_0:
        /*0010*/  MUFU.EX2 R4, R4 ;
        /*0020*/  HGMMA.64x32x16.F32.BF16 R40, R56, gdesc[UR16], R40 ;
        /*0030*/  IADD3 R0, R0, 0x80, RZ ;
        /*0040*/  ISETP.GE.U32.AND P0, PT, R0, 0x400, PT ;
        /*0050*/  @!P0 BRA `(.L_x_0) ;
        /*0060*/  EXIT ;
"""


@pytest.mark.parametrize(
    ("initialization", "trip_count", "is_unknown"),
    [("S2R R0, SR_TID.X", 7, False), ("LDG.E R0, desc[UR4][R2.64]", 1, True)],
)
def test_instruction_count_follows_loops(initialization, trip_count, is_unknown):
    listing = LOOP_LISTING.format(initialization=initialization)
    counts = count_thread_instructions(listing, 128, grid=(1, 1, 1), block=(256, 1, 1))
    assert counts.instructions == 2 + 5 * trip_count
    assert counts.special_functions == trip_count
    assert counts.half_flops == trip_count * 2 * 64 * 32 * 16 / 128
    assert counts.has_unknown_trip_count == is_unknown
