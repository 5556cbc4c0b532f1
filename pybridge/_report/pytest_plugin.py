"""The `no_leaks` fixture, which pytest finds through an entry point."""

from collections.abc import Iterator

import pytest

from pybridge._report.leaks import assert_no_leaks


@pytest.fixture
def no_leaks() -> Iterator[None]:
    """Fail the test if it leaves tensor memory or handles behind."""
    with assert_no_leaks():
        yield
