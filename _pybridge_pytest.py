"""The `no_leaks` fixture. Every project's pytest loads this, so it imports pybridge on use."""

from collections.abc import Iterator

import pytest


@pytest.fixture
def no_leaks() -> Iterator[None]:
    """Fail the test if it leaves tensor memory or handles behind."""
    from pybridge import assert_no_leaks

    with assert_no_leaks():
        yield
