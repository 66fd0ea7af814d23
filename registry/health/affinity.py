"""Keeps a conversation on the server of a pool that has its prompt cached."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from hashlib import sha256

from registry.core.messages import Message

REMEMBERED_TURNS = 10_000
SHORT_PROMPT_CHARACTERS = 200
"""A prompt this short takes no time to read again."""
OWN_FOLLOW_UPS = 20
"""After this many in a row that continue its own turns, a process takes it that no other shares them."""
_ATTACHMENT_SAMPLE = 4096


class Conversation:
    """What a request's own messages tell about the conversation that it belongs to."""

    __slots__ = ("history", "key", "previous_turn", "short", "turn")

    def __init__(self, messages: Sequence[Message], user_id: str | None) -> None:
        asked = next((n for n, message in enumerate(messages) if message.role == "user"), 0)
        answers = [n for n in range(asked + 1, len(messages)) if messages[n].role == "assistant"]
        opening = [_identity(message) for message in messages[: answers[0] if answers else None]]
        self.key = _digest(str(user_id), *opening)
        """The same for every turn, in every process."""
        self.turn = hash((self.key, len(messages), messages[-1].text))
        self.short = not answers and sum(map(len, opening)) < SHORT_PROMPT_CHARACTERS
        self.previous_turn: int | None = None
        self.history: int | None = None
        """All up to the last answer. An opening turn has none."""
        if answers:
            self.previous_turn = hash((self.key, answers[-1], messages[answers[-1] - 1].text))
            self.history = hash((self.previous_turn, messages[answers[-1]].text))


class Affinity:
    """Chooses a conversation's server by rendezvous hashing, with a bound on that server's load.

    A hash lets processes agree with nothing shared, but can put two conversations on one server while
    another has none. A process that has seen this happen, and that gets the follow-ups of its own turns,
    needs nobody's agreement: it gives each new conversation the server that has been unused the longest.
    """

    def __init__(self, urls: Sequence[str]) -> None:
        self._urls = [url.encode() for url in urls]
        self._served: OrderedDict[int | None, int] = OrderedDict()
        """Where this process sent recent turns, so that one which is off its hashed server is found again."""
        self._last_read = OrderedDict.fromkeys(range(len(urls)), b"")
        """The key of the conversation that each server read last. The longest unused server is first."""
        self._has_collided = False
        self._own_follow_ups = OWN_FOLLOW_UPS

    def choose(self, conversation: Conversation, loads: Mapping[int, int]) -> int:
        """The server for this turn. `loads` has the calls in flight on each usable server."""
        served, fewest = self._served, min(loads.values())
        # A cached prompt is worth a short queue. An opening turn has none, and leaves no server idle.
        most = 2 * fewest + 2 if self._follows_up(conversation) else fewest * 1.25
        willing = [server for server, load in loads.items() if load <= most]
        if (last := served.get(conversation.previous_turn)) in willing:
            return last
        repeated_on = served.get(conversation.turn)
        if conversation.short and repeated_on is not None:
            # In turn, or every conversation that opens with "Hello" would share one server.
            return next((server for server in willing if server > repeated_on), willing[0])
        if conversation.history is None and self._has_collided and self._own_follow_ups >= OWN_FOLLOW_UPS:
            return next(server for server in (repeated_on, *self._last_read) if server in willing)
        return max(willing, key=lambda server: sha256(conversation.key + self._urls[server]).digest())

    def remember(self, conversation: Conversation, server: int) -> None:
        if self._follows_up(conversation):
            home = self._served.get(conversation.previous_turn)
            self._own_follow_ups = 0 if home is None else self._own_follow_ups + 1
            self._has_collided |= home is not None and self._last_read[home] != conversation.key
        self._last_read[server] = conversation.key
        self._last_read.move_to_end(server)
        for mark in filter(None, (conversation.turn, conversation.history)):
            self._served[mark] = server
            self._served.move_to_end(mark)
            if len(self._served) > 2 * REMEMBERED_TURNS:
                self._served.popitem(last=False)

    def answered(self, conversation: Conversation, server: int) -> None:
        """Notes the server that answered a turn, since a hedge may have been sent elsewhere and lost."""
        if conversation.turn in self._served:
            self._served[conversation.turn] = server

    def _follows_up(self, conversation: Conversation) -> bool:
        """True if it continues a history for the first time. One that is continued often is a template."""
        return conversation.history is not None and conversation.history not in self._served


def _identity(message: Message) -> str:
    """A message's text, and the end of each attachment, which tells scans of one form apart cheaply."""
    if isinstance(message.content, str):
        return message.content
    attached = [image.data or image.url for image in message.images] + [d.data for d in message.documents]
    return message.text + "".join([content[-_ATTACHMENT_SAMPLE:] for content in attached])


def _digest(*texts: str) -> bytes:
    return sha256("\0".join(texts).encode(errors="replace")).digest()
