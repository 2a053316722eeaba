from blockmgr.bench.runner import run_suites
from blockmgr.bench.shapes import SMOLLM2
from blockmgr.transfer.kernels.host import HostKernel


def test_the_ceiling_is_labelled_as_one_and_leaves_no_stub_behind(tmp_path):
    kernel = HostKernel.run
    report = run_suites(["ceiling"], directory=tmp_path, repeats=1, quick=True, shapes=(SMOLLM2,))
    assert report.failed == {} and HostKernel.run is kernel
    assert ["not a transfer speed" in comparison.case for comparison in report.comparisons] == [True, True]
    assert all(row.median for comparison in report.comparisons for row in comparison.measurements)
