"""Attention's record, and what lies where in the tile's memories.

    TMEM   | bias | scores, scores | output, output | Q mask, Q mask | state P, state P |

    SMEM   | K V | K V | ... | K V | K V | K V |
           '------ kept blocks ----'-- ring ---'

Each pair in TMEM is two buffers that take turns, or one if there is no room for both. In SMEM, the first blocks of keys
are kept for all the queries that share them, and the others pass through a ring of two. If all are kept, there is no
ring, and the next group's keys lie behind them where they fit. If not even one block fits, SMEM is *cramped*, and
single submatrices pass through it.
"""

from dataclasses import dataclass

from bwgmma.model.tile.constants import FRAGMENT, MOST_KEYS, SMEM_BASE, STATE_BYTES
from bwgmma.programs.job import STEP, STEP_LOG, STRIP, STRIP_LOG, Address, Job, pieces, rarely, state

OPERAND_BYTES = STRIP * STEP  # Of a submatrix of Q, K, P or V.
FP32_LOG = 2
SUM_BYTES = STRIP * STRIP << FP32_LOG  # Of a submatrix of the scores, the bias or the output.
MASK_KEYS_LOG = 7  # Of the keys in a fragment of the mask.
BIAS_AT = 0
FEW_QUERIES = STRIP // 2
# The sequencer cannot divide. Nibble n is how many more heads of n + 1 queries fit a strip.
MORE_HEADS = sum((STRIP // (n + 1) - 1) << (4 * n) for n in range(FEW_QUERIES))


@dataclass(kw_only=True)
class Plan(Job):
    """Sizes are at least 1, and strides count bytes."""

    q: Address
    k: Address
    v: Address
    out: Address
    q_stride: int
    k_stride: int
    v_stride: int
    out_stride: int
    q_head_stride: int
    k_head_stride: int
    v_head_stride: int
    out_head_stride: int
    q_batch_stride: int = 0
    k_batch_stride: int = 0
    v_batch_stride: int = 0
    out_batch_stride: int = 0
    batch: int = 1
    key_heads: int
    group: int = 1  # The heads of Q that share each of those.
    queries: int
    keys: int
    head_size: int
    value_size: int
    q_format: int
    k_format: int
    v_format: int
    scale: int  # FP32.
    diagonal: int  # Query i sees the keys up to i + diagonal. A single query sees all.
    block: int  # Keys at a time.
    tmem_bytes: int
    smem_bytes: int
    window: int = 0  # Unless it is 0, a query sees only its last so many keys. Then `diagonal` <= `keys` - `queries`.
    out_bf16: int = 0
    bias: Address = 0  # FP32 [batch, heads, queries, blocks, keys up to whole fragments]. Any stride may be 0.
    bias_stride: int = 0
    bias_head_stride: int = 0
    bias_batch_stride: int = 0
    # Dense bits of the same shape. Where heads share a strip, they must also hide what the diagonal and the window do.
    mask: Address = 0
    mask_stride: int = 0

    heads_per_strip: int = state(1)
    skipped_blocks: int = state(0)  # Before the first query's window.
    q_tiles: int = state()  # Submatrices across a head.
    out_tiles: int = state()
    p_tiles: int = state()  # Across a block.
    mask_row_bytes: int = state(0)
    bias_keys: int = state(0)  # Those whose bias fits in TMEM at once.
    spare_bytes: int = state()  # Of TMEM.
    # The buffers in use. An exclusive or with its toggle takes an address to the other buffer.
    scores_at: int = state(0)
    scores_toggle: int = state()
    out_at: int = state()
    out_toggle: int = state()
    q_at: int = state()
    q_toggle: int = state()
    p_at: int = state()
    p_toggle: int = state()
    ring_at: int = state()
    ring_toggle: int = state()
    k_bytes: int = state()  # Of a block's K, and of its K and V.
    block_bytes: int = state()
    kept_keys: int = state(0)
    kept_bytes: int = state(0)
    is_cramped: int = state()

    @property
    def shares_strips(self) -> bool:
        return self.heads_per_strip > 1

    @property
    def has_one_bias_row(self) -> bool:
        """Whether all rows of a strip have the same bias."""
        return not (self.bias_stride or (self.shares_strips and self.bias_head_stride))

    def plan(self) -> None:
        if rarely(self.group > 1 and self.queries <= FEW_QUERIES):
            self._fill_strips_with_heads()
        if rarely(self.window):
            self._skip_hidden_blocks()
        self.q_tiles = pieces(self.head_size, STEP_LOG)
        self.out_tiles = pieces(self.value_size, STRIP_LOG)
        self.p_tiles = pieces(self.block, STEP_LOG)
        if self.mask or self.shares_strips:
            self.mask_row_bytes = pieces(self.block, MASK_KEYS_LOG) * FRAGMENT
        self._lay_out_tmem()
        self._lay_out_smem()

    def _fill_strips_with_heads(self) -> None:
        if self.queries > 1 or self.window:
            self.heads_per_strip = ((MORE_HEADS >> (4 * (self.queries - 1))) & 15) + 1
            return
        # A decoded token sees all keys, so the heads of its group can pass for the queries of one head.
        self.queries = self.group
        self.q_stride = self.q_head_stride
        self.out_stride = self.out_head_stride
        self.bias_stride = self.bias_head_stride
        self.q_head_stride *= self.group
        self.out_head_stride *= self.group
        self.bias_head_stride *= self.group
        self.group = 1

    def _skip_hidden_blocks(self) -> None:
        """The keys are counted anew from the first block that a query sees."""
        for _ in range(self.block - 1, self.diagonal - self.window + 1, self.block):
            self.skipped_blocks += 1
        skipped_keys = self.block * self.skipped_blocks
        self.k += self.k_stride * skipped_keys
        self.v += self.v_stride * skipped_keys
        self.keys -= skipped_keys
        self.diagonal -= skipped_keys

    def _lay_out_tmem(self) -> None:
        scores = self.p_tiles * (2 * SUM_BYTES)
        out = self.out_tiles * SUM_BYTES
        p = STATE_BYTES + self.p_tiles * OPERAND_BYTES
        q = self.q_tiles * OPERAND_BYTES + self.mask_row_bytes * STRIP
        self.spare_bytes = self.tmem_bytes - scores - out - p - q
        if self.bias:
            self._make_room_for_bias(scores)
        second_p = self._take(p)
        second_out = self._take(out) if second_p else 0
        # A long P V gives softmax time to free the only buffer of scores, so then Q comes first.
        second_scores = self._take(scores) if self.out_tiles <= 4 or scores + q <= self.spare_bytes else 0
        second_q = self._take(q)
        self.out_at = self.scores_at + scores + second_scores
        self.q_at = self.out_at + out + second_out
        self.p_at = self.q_at + q + second_q
        self.scores_toggle = _toggle(self.scores_at, second_scores)
        self.out_toggle = _toggle(self.out_at, second_out)
        self.q_toggle = _toggle(self.q_at, second_q)
        self.p_toggle = _toggle(self.p_at, second_p)

    def _take(self, size: int) -> int:
        """The size if TMEM has so much to spare, and otherwise 0."""
        if rarely(size > self.spare_bytes):
            return 0
        self.spare_bytes -= size
        return size

    def _make_room_for_bias(self, scores_bytes: int) -> None:
        size = SUM_BYTES
        self.bias_keys = MOST_KEYS
        if not self.has_one_bias_row:
            size = max(SUM_BYTES, min(self.spare_bytes & -SUM_BYTES, scores_bytes))
            self.bias_keys = size // (SUM_BYTES // STRIP)
        self.spare_bytes -= size
        self.scores_at = BIAS_AT + size

    def _lay_out_smem(self) -> None:
        self.k_bytes = self.p_tiles * self.q_tiles * (2 * OPERAND_BYTES)
        self.block_bytes = self.k_bytes + self.p_tiles * self.out_tiles * OPERAND_BYTES
        room = self.smem_bytes - self.block_bytes
        self.is_cramped = int(room < 0)
        while self.kept_keys < self.keys and self.kept_bytes <= room:
            self.kept_keys += self.block
            self.kept_bytes += self.block_bytes
        # With a window, it is enough to keep the keys that two strips need at once.
        needed = min(self.keys, self.window + self.block + (2 * STRIP - 2)) if self.window else self.keys
        if self.kept_keys < needed:
            self.kept_keys = max(0, self.kept_keys - 2 * self.block)
            self.kept_bytes = max(0, self.kept_bytes - 2 * self.block_bytes)
        self.ring_at = SMEM_BASE + self.kept_bytes
        self.ring_toggle = _toggle(self.ring_at, self.block_bytes) if self.block_bytes <= room else 0


def _toggle(first_at: int, distance: int) -> int:
    return first_at ^ (first_at + distance)
