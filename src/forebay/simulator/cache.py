"""The simulator's prefix cache, with vLLM's counts of queries and hits."""

from forebay.blocks import SeenBlocks, blocks_of

CHARACTERS_A_TOKEN = 4
_BLOCK_TOKENS = 16
_BLOCK = _BLOCK_TOKENS * CHARACTERS_A_TOKEN


class PrefixCache:
    def __init__(self) -> None:
        self._seen = SeenBlocks()
        self.queries = 0
        self.hits = 0

    def use(self, text: str, size_tokens: int) -> int:
        """How many of the text's tokens were there already."""
        if not size_tokens:
            return 0
        blocks = blocks_of(text, _BLOCK)
        found = self._seen.match(blocks)
        self._seen.add(blocks, size_tokens // _BLOCK_TOKENS)
        self.queries += len(text) // CHARACTERS_A_TOKEN
        self.hits += found * _BLOCK_TOKENS
        return found * _BLOCK_TOKENS
