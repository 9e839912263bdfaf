"""Removes what has no effect: lines whose results nothing reads, empty blocks, and choices between equal ways."""

from collections import Counter
from collections.abc import Sequence

from bwgmma.programs.compiler.blocks import Block, Liveness, live_in, live_out, needed_lines


def joined(blocks: Sequence[Block]) -> list[Block]:
    """Without the blocks that nothing leads to, and with each straight run of blocks as one."""
    arrivals, result = Counter(blocks[:1]), list[Block]()
    for block in blocks:
        arrivals.update(block.targets if arrivals[block] else ())
    for block in filter(arrivals.get, blocks):
        if result and result[-1].targets == (block,) and arrivals[block] == 1 and not block.is_rare:
            result[-1].lines += block.lines
            result[-1].targets = block.targets
        else:
            result.append(block)
    return result


def drop_dead_lines(blocks: Sequence[Block]) -> Liveness:
    live = live_in(blocks)
    for block in blocks:
        block.lines = list(needed_lines(block, live_out(block, live)))[::-1]
    return live


def skip_empty_blocks(blocks: Sequence[Block]) -> list[Block]:
    """After this, a loop may have several ways in."""
    skipped = dict[Block, Block]()

    def onward(block: Block) -> Block:
        while block in skipped:
            block = skipped[block]
        return block

    for block in reversed(blocks):
        block.targets = tuple(dict.fromkeys(map(onward, targets := block.targets)))
        if len(block.targets) < len(targets):
            block.lines.pop()
        if not block.lines and block is not blocks[0] and block.targets != (block,):
            skipped[block] = block.targets[0]
    for block in blocks:
        block.targets = tuple(map(onward, block.targets))
    return [block for block in blocks if block not in skipped]
