"""Budgets as people type them, and the limits that the system sets."""

import resource
import sys

import pytest
from children import run_python

import pybridge
from pybridge._governor.budget import parse_budget
from pybridge._governor.limits import cgroup_limits

pytestmark = pytest.mark.no_julia


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("8GiB", 8 * 2**30),
        ("8 GB", 8 * 10**9),
        ("8g", 8 * 2**30),
        (" 0.5 gib\n", 2**29),
        ("200Mi", 200 * 2**20),
        ("80%", 800),
        ("12.5 %", 125),
        ("4096", 4096),
        ("4096 B", 4096),
        (4096, 4096),
        (8e9, 8 * 10**9),
    ],
)
def test_accepted_budgets(typed, expected):
    assert parse_budget(typed).bytes_of(1000) == expected


@pytest.mark.parametrize(
    "typed",
    [
        *("", "lots", "GB", "8 gigs", "8,5 GB", "8GB4", "-1GB", "0", "0g", "0%", "101%", "0.8"),
        *("9" * 400 + "g", 0, -5, 0.8, float("nan"), float("inf"), True, [8]),
    ],
)
def test_anything_else_is_refused_with_the_accepted_forms(typed):
    with pytest.raises(ValueError, match=r"cannot be .*'8GiB'.*'80%'.*bytes"):
        pybridge.govern(budget=typed)


def test_a_budget_must_be_named():
    with pytest.raises(TypeError, match="budget='8g'"):
        pybridge.govern("8g")


def test_a_bad_budget_in_the_environment_is_named():
    code = "import pybridge; pybridge.maybe_reclaim()"
    error = run_python(code, env={"PYBRIDGE_BUDGET": "big"}, status=1).stderr
    assert "PYBRIDGE_BUDGET cannot be 'big'" in error


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step\n",
            {
                "job/step/memory.max": "max",
                "job/step/memory.current": "10",
                "job/memory.max": "1000",
                "job/memory.current": "700",
                "job/memory.stat": "anon 500\ninactive_file 100",
            },
        ),
        (
            "3:cpu:/other\n2:memory:/not/mounted\n",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "700",
                "memory/memory.stat": "total_inactive_file 100",
            },
        ),
    ],
)
def test_cgroup_limits(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_limits(tmp_path / "membership", tmp_path)) == [(1000, 400)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces rlimits")
@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_an_rlimit_is_the_limit(kind):
    code = f"""
    import resource
    from pybridge._governor.limits import host_limit
    resource.setrlimit({kind}, (2**29, 2**29))
    print(*host_limit())
    """
    capacity, room = map(int, run_python(code).stdout.split())
    assert capacity == 2**29 > room > 0
