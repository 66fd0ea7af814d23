"""Whatever goes wrong, what a provider bills never passes a cap or what we counted."""

import pytest

from tests.budget import chaos


@pytest.mark.parametrize("seed", range(2))
def test_the_bill_never_passes_a_cap(state, seed):
    budgets, billed = chaos.run(seed, state)
    assert {each.scope.partition(":")[0] for each in budgets} == {"total", "model", "key", "user"}
    for each in budgets:
        assert billed[each.scope] <= each.spent + each.reserved <= each.cap, each
    assert any(each.refused_at or each.spent + each.reserved > each.cap * 3 / 4 for each in budgets)
    assert billed["total"] > 0
