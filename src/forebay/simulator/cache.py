"""A prefix cache like vLLM's: whole blocks, each known by all before it. The least recently used go first."""

from collections import OrderedDict

CHARACTERS_A_TOKEN = 4
_BLOCK_TOKENS = 16
_BLOCK = _BLOCK_TOKENS * CHARACTERS_A_TOKEN


class PrefixCache:
    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self.queries = 0
        self.hits = 0

    def use(self, text: str, size_tokens: int) -> int:
        """How many of the text's tokens were there already."""
        if not size_tokens:
            return 0
        chain = 0
        blocks = [chain := hash((chain, text[at : at + _BLOCK])) for at in range(0, len(text) - _BLOCK + 1, _BLOCK)]
        found = next((count for count, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) * _BLOCK_TOKENS > size_tokens:
            self._blocks.popitem(last=False)
        self.queries += len(text) // CHARACTERS_A_TOKEN
        self.hits += found * _BLOCK_TOKENS
        return found * _BLOCK_TOKENS
