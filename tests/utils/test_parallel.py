import pytest

from osrbench.utils.parallel import get_cpu_count


@pytest.mark.parametrize(
    ("variable", "value"), [("OMP_NUM_THREADS", "1"), ("OMP_NUM_THREADS", "1,4"), ("SLURM_CPUS_PER_TASK", "1")]
)
def test_cpu_count_respects_limit(monkeypatch, variable, value):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv(variable, value)
    assert get_cpu_count() == 1
