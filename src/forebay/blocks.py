"""The blocks of a prefix cache like vLLM's: the simulator's own, and the client's guess at a server's."""

from collections import OrderedDict


def blocks_of(text: str, size: int, model: str = "") -> list[int]:
    """A hash for each whole block of `size` characters, which covers all that comes before the block too."""
    chain = hash(model)
    return [chain := hash((chain, text[at : at + size])) for at in range(0, len(text) - size + 1, size)]


class SeenBlocks:
    """The least recently used go first."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, blocks: list[int]) -> int:
        return next((count for count, block in enumerate(blocks) if block not in self._blocks), len(blocks))

    def add(self, blocks: list[int], most: int) -> None:
        # Backwards, so that the end of a prompt is forgotten before its start.
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > most:
            self._blocks.popitem(last=False)
