"""The spend that a released version recorded is right for any range of days."""

from datetime import UTC, datetime, timedelta

import pytest

from registry import ExecutionContext, create_container
from tests.released.conftest import FIRST, SECOND
from tests.released.test_state import WRITER, configured  # noqa: F401


@pytest.mark.parametrize("released", [FIRST, SECOND], ids=["0.1.0", "0.2.0"], indirect=True, scope="session")
@pytest.mark.usefixtures("configured")
def test_a_day_with_calls_from_before_and_after_the_upgrade_is_whole(run_released):
    run_released("-c", WRITER)
    container, today = create_container(), datetime.now(UTC).date()
    usage, days = container.usage(), (today - timedelta(3), today + timedelta(3))
    container.client().chat("hi", ExecutionContext(tier=2, user_id="u1"))
    month, (week, missing) = usage.report(), usage.summarize(*days)
    assert (week.total, week.total.calls, missing) == (month.total, 13, 0)
    assert [(row.name, row.cost) for row in week.by_user] == [(row.name, row.cost) for row in month.by_user]
    assert [row.cache_hits for row in (*week.by_tier, *month.by_tier)] == [0, 0, None, None]
    for only, calls in (("caller", "ward"), 4), (("tier", "layer2"), 7), (("user", "u1"), 4):
        assert usage.summarize(*days, [only])[0].total.calls == len(usage.latest(*days, [only], 50)) == calls
    container.release()
