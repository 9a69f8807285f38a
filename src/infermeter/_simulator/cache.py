"""The prefix cache: blocks of KV that outlive their request until their room is needed."""

from collections import OrderedDict
from collections.abc import Iterable

Block = tuple[int, int]  # a key that stands for the block and everything before it, and its tokens


def chain(parts: Iterable[tuple[object, int]]) -> list[Block]:
    """Blocks from a prompt's leading parts, so that a part matches only after the same beginning."""
    key, blocks = 0, []
    for content, tokens in parts:
        key = hash((key, content))
        blocks.append((key, tokens))
    return blocks


class PrefixCache:
    def __init__(self) -> None:
        self.held_tokens = 0  # in blocks that running sequences use, each block counted once
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, int] = OrderedDict()
        self._idle_tokens = 0

    def match(self, blocks: list[Block], most_tokens: int) -> tuple[int, int]:
        """The leading tokens that are cached, and how many of them are in use already."""
        cached = in_use = 0
        for key, tokens in blocks:
            used = key in self._users
            if cached + tokens > most_tokens or not (used or key in self._idle):
                break
            cached += tokens
            in_use += tokens * used
        return cached, in_use

    def hold(self, key: int, tokens: int) -> None:
        users = self._users.get(key, 0)
        self._users[key] = users + 1
        if not users:
            self.held_tokens += tokens
            self._idle_tokens -= self._idle.pop(key, 0)

    def release(self, blocks: list[Block]) -> None:
        """Last block first: a prompt's end is of no use without its beginning, so it is evicted first."""
        for key, tokens in reversed(blocks):
            if users := self._users.pop(key) - 1:
                self._users[key] = users
            else:
                self.held_tokens -= tokens
                self._idle[key] = tokens
                self._idle_tokens += tokens

    def evict(self, free_tokens: int) -> None:
        while self._idle_tokens > free_tokens and self._idle:
            self._idle_tokens -= self._idle.popitem(last=False)[1]
