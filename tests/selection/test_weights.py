import pytest

from registry import ConfigError, ExecutionContext
from registry.testing import faults
from tests.fleet import chain


@pytest.mark.parametrize("tier", [None, 1])
def test_weights_share_conversations_and_each_keeps_its_model(connect, serve, tier):
    client = connect(chain(serve(), serve(), serve(), layer={"weights": {"a": 3, "b": 1}}))
    models = []
    for number in range(60):
        turns = [{"role": "user", "content": f"Case {number}"}]
        models.append(client.chat(turns, ExecutionContext(tier=tier)).model_id)
        turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        assert client.chat(turns, ExecutionContext(tier=tier)).model_id == models[-1]
    assert set(models) == {"a", "b"}
    assert 7 <= models.count("b") <= 24


def test_the_other_models_stand_behind_the_drawn_one_and_a_named_model_goes_first(connect, serve):
    client = connect(chain(serve(), serve().always(faults.error(500)), layer={"weights": {"b": 1}}))
    for context, tried in ((None, ["b", "a"]), (ExecutionContext(preferred_model="a"), ["a"])):
        assert [attempt.model_id for attempt in client.chat("Hi", context).attempts] == tried


def test_a_weight_adds_no_model_to_a_tier(connect, serve):
    with pytest.raises(ConfigError, match="only its `model` and `backups`"):
        connect(chain(serve(), layer={"weights": {"gpt-4o": 1}})).chat("Hi")
