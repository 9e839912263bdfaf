"""The schedule of attention, which the sequencer runs.

A *step* takes a strip of 16 queries against one block of keys. The array does a step's scores before the last step's
P V, which leaves softmax a whole step to finish. A *group* is one strip or, where there is room, a *pair* that shares
a pass over K and V.
"""

from dataclasses import dataclass

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.tile.constants import FRAGMENT, MOST_KEYS, SMEM_BASE, STATE_BYTES
from bwgmma.model.tile.requests import shape
from bwgmma.programs.gemm_schedule import STEP_LOG, STRIP, STRIP_LOG
from bwgmma.programs.job import Job, pieces, rarely

OPERAND_LOG, C_LOG, MASK_KEYS_LOG = 9, 10, 7  # Of a tile's bytes in FP8 and in FP32, and of the keys in a fragment.
P_FORMAT, SUM_FORMAT = E4M3.port_code, FP32.port_code


@dataclass(kw_only=True)
class Attention(Job):
    """For each head of each member of a batch. Sizes are at least 1, and strides count bytes."""

    # The C driver relies on the order of the addresses and strides.
    q: int
    k: int
    v: int
    out: int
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
    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    q_format: int
    k_format: int
    v_format: int
    scale: int  # FP32.
    diagonal: int  # Query i sees the keys up to i + diagonal.
    block: int  # At most `keys`.
    tmem_bytes: int
    smem_bytes: int
    # 0, or dense bits [heads in all, queries, blocks, keys up to whole fragments].
    mask: int = 0
    mask_stride: int = 0

    def run(self) -> None:
        self._lay_out_tmem()
        self._lay_out_smem()
        self.stored_bytes = pieces(self.out_tiles, 1) << C_LOG - STRIP_LOG
        self.tile.set_c_format(SUM_FORMAT)
        self.tile.set_scale(self.scale)
        self.tile.set_store_stride(self.out_stride)
        if rarely(self.mask):
            self.tile.set_masked(1)
        self.owed_keys = self.owed_v = self.state = self.other_state = 0
        self.head = self.top = self.loaded = self.q_loaded = 0
        self.begins_group = 1
        while True:
            if self.batch:
                self._find_step()
                self._score()
                if self.has_room:
                    self._softmax()
                    self._load_v()
                if rarely(self.left <= self.block):
                    self._fetch_q_ahead()
            if self.owed_keys:
                self._accumulate()
            if rarely(not self.batch):
                break
            if rarely(not self.has_room):  # The last step had the buffer of P, or that of V, until now.
                self._load_v()
                self._softmax()
            self._owe_product()
            self._pass_step()

    def _lay_out_tmem(self) -> None:
        """The scores, the output, P and Q have two buffers each, or those of them for which there is room."""
        self.q_tiles = pieces(self.head_size, STEP_LOG)
        self.out_tiles = pieces(self.value_size, STRIP_LOG)
        self.chunks = pieces(self.block, STEP_LOG)
        self.mask_row = 0
        if rarely(self.mask):
            self.mask_row = pieces(self.block, MASK_KEYS_LOG) << STRIP_LOG
        scores = self.chunks << C_LOG + 1
        out = self.out_tiles << C_LOG
        p = (self.chunks << OPERAND_LOG) + STATE_BYTES
        q = (self.q_tiles << OPERAND_LOG) + (self.mask_row << STRIP_LOG)
        spare = self.tmem_bytes - scores - out - p - q
        second_p = p if p <= spare else 0
        spare -= second_p
        second_out = out if second_p and out <= spare else 0
        spare -= second_out
        # A long P V gives softmax time to free the only buffer of scores, so then Q comes first.
        second_scores = scores if scores + (q if self.out_tiles > 4 else 0) <= spare else 0
        second_q = q if q <= spare - second_scores else 0
        # What is used at the same time goes to different quarters of TMEM, which have banks of their own.
        quarter = self.tmem_bytes >> 2
        self.out_at = scores + second_scores
        self.q_at = self.out_at + out + second_out
        if scores <= quarter and out << 1 <= quarter and p + second_p + q + second_q <= quarter:
            second_scores = quarter
            self.out_at = quarter << 1
            self.q_at = self.out_at + quarter
        self.p_at = self.q_at + q + second_q
        # An exclusive or with its toggle takes an address from one buffer to the other.
        self.scores_at = 0
        self.scores_toggle = second_scores
        self.out_toggle = self.out_at ^ self.out_at + second_out
        self.q_toggle = self.q_at ^ self.q_at + second_q
        self.p_toggle = self.p_at ^ self.p_at + second_p

    def _lay_out_smem(self) -> None:
        """Each block of K lies before its block of V. The first `kept` keys stay for a head, and the rest pass through
        a ring of two blocks. Where SMEM cannot hold even one, tiles pass through singly.
        """
        self.k_bytes = self.chunks * self.q_tiles << OPERAND_LOG + 1
        self.block_bytes = self.k_bytes + (self.chunks * self.out_tiles << OPERAND_LOG)
        self.kept = self.kept_bytes = self.is_cramped = 0
        room = self.smem_bytes - self.block_bytes
        if rarely(room < 0):
            self.is_cramped = 1
        while self.kept < self.keys and self.kept_bytes <= room:
            self.kept += self.block
            self.kept_bytes += self.block_bytes
        self.head_at = self.single_at = self.b_start = SMEM_BASE
        if self.kept < self.keys:
            self.kept = max(self.kept - (self.block << 1), 0)
            self.kept_bytes = max(self.kept_bytes - (self.block_bytes << 1), 0)
            self.ring_at = self.b_start + self.kept_bytes
            self.ring_toggle = self.ring_at ^ self.ring_at + self.block_bytes if self.block_bytes <= room else 0

    def _reach(self, end: int) -> int:
        """The keys that the queries before `end` see. Without any they get one, masked, for the sake of their zeros."""
        return min(max(1, end + self.diagonal), self.keys)

    def _find_step(self) -> None:
        if rarely(self.begins_group):
            self.begins_group = self.start = self.mask_offset = self.is_pair = 0
            self.row = self.top
            self.bottom = min(self.queries, self.top + STRIP)
            self.top_reach = self.group_reach = self._reach(self.bottom)
            # With one buffer of Q, a pair loads it at each step, which pays only while it saves loads of K and V.
            at_hand = 0 if self.q_toggle else min(self.loaded, self.kept)
            if self.top_reach > at_hand and self.out_toggle and self.bottom < self.queries:
                self.is_pair = 1
                self.bottom = min(self.queries, self.bottom + STRIP)
                self.group_reach = self._reach(self.bottom)
            self.block_at = self.head_at
            self.begins_block = 1
        if self.begins_block:
            self.begins_block = 0
            self.block_keys = min(self.keys - self.start, self.block)
            self.present = self.loaded - self.start
            if self.start >= self.kept:
                self.present = 0
                self.block_at = self.ring_at = self.ring_at ^ self.ring_toggle
            if rarely(self.start >= self.top_reach):  # Only the second strip reaches this block.
                self._to_other_strip()
        self.left = (self.top_reach if self.row == self.top else self.group_reach) - self.start
        self.step_keys = min(self.left, self.block)
        self.rows = min(self.queries - self.row, STRIP)
        # Keys are loaded as the diagonal reaches them, in whole tiles of V.
        self.new_keys = 0
        self.has_room = self.p_toggle
        if self.step_keys > self.present and not self.is_cramped:
            self.new_keys = min(pieces(self.step_keys, STEP_LOG) << STEP_LOG, self.block_keys) - self.present
            self.first_new = self.start + self.present
            if rarely(self.block_at + self.k_bytes == self.owed_v and not self.present):
                self.has_room = 0

    def _to_other_strip(self) -> None:
        self.row += STRIP
        self.out_at ^= self.out_toggle
        self.q_at ^= self.q_toggle
        state = self.state
        self.state = self.other_state
        self.other_state = state

    def _pass_step(self) -> None:
        self.scores_at ^= self.scores_toggle
        self.p_at ^= self.p_toggle
        if self.is_pair:
            self._to_other_strip()
            if self.row < self.bottom:
                return
            self.row = self.top
        self.start += self.block
        self.mask_offset += self.mask_row
        self.block_at += self.block_bytes
        self.begins_block = 1
        if self.start < self.group_reach:
            return
        if not self.is_pair:
            self._to_other_strip()
        self.begins_group = 1
        self.top = self.bottom
        if rarely(self.top == self.queries):
            self._pass_head()

    def _pass_head(self) -> None:
        self.top = self.loaded = self.q_loaded = 0
        self.head_at += self.kept_bytes
        if self.kept < self.keys or self.head_at + self.kept_bytes > self.b_start + self.smem_bytes:
            self.head_at = self.b_start
        if rarely(self.mask):
            self.mask += self.mask_stride * self.queries
        self.q += self.q_head_stride
        self.k += self.k_head_stride
        self.v += self.v_head_stride
        self.out += self.out_head_stride
        self.head += 1
        if self.head == self.heads:
            self.head = 0
            self.batch -= 1
            self.q += self.q_batch_stride - self.q_head_stride * self.heads
            self.k += self.k_batch_stride - self.k_head_stride * self.heads
            self.v += self.v_batch_stride - self.v_head_stride * self.heads
            self.out += self.out_batch_stride - self.out_head_stride * self.heads

    def _score(self) -> None:
        self._describe_keys()
        if self.new_keys:
            row_bytes = self.q_tiles << STEP_LOG
            self.tile.set_load_stride(self.k_stride)
            self.tile.set_extent(shape(self.new_keys, self.head_size))
            place = self.block_at + row_bytes * self.present
            block = shape(pieces(self.new_keys, STRIP_LOG) << STRIP_LOG, row_bytes)
            self.tile.load_tiles(place, self.k + self.k_stride * self.first_new, block)
        if rarely(self.row >= self.q_loaded):
            self._load_q(self.row)
        self.tile.set_a_format(self.q_format)
        self.tile.set_b_format(self.k_format)
        self.tile.set_b_transposed(1)
        if rarely(self.is_cramped):
            self._score_singly()
            return
        self.tile.set_steps(self.q_tiles)
        self.tile.set_pitch(self.q_tiles)
        self.tile.set_columns(pieces(self.step_keys, STRIP_LOG))
        self.tile.multiply_tiles(self.q_at, self.block_at, self.scores_at, zero=1)

    def _load_q(self, row: int) -> None:
        self.tile.set_load_stride(self.q_stride)
        self.tile.set_extent(shape(min(self.queries - row, STRIP), self.head_size))
        self.tile.load_tiles(self.q_at, self.q + self.q_stride * row, shape(STRIP, self.q_tiles << STEP_LOG))
        if self.q_toggle or not self.is_pair:  # Otherwise the two strips take turns in one buffer.
            self.q_loaded = row + STRIP

    def _fetch_q_ahead(self) -> None:
        """This strip has had its last scores, so the strip after the next can have its buffer."""
        row = self.row + 2 * STRIP
        if self.q_toggle and row == self.q_loaded and row < self.queries:
            self._describe_keys()
            self._load_q(row)

    def _describe_keys(self) -> None:
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(1)

    def _softmax(self) -> None:
        if rarely(self.mask):
            self._load_mask()
        self.tile.set_keys(self.step_keys)
        self.tile.set_diagonal(min(max(-MOST_KEYS, self.row + self.diagonal - self.start), MOST_KEYS))
        if self.start:
            self.tile.softmax_next(self.scores_at, self.p_at, self.state)
        else:
            self.tile.softmax_first(self.scores_at, self.p_at)

    def _load_v(self) -> None:
        if self.new_keys:
            row_bytes = self.out_tiles << STRIP_LOG
            self._describe_v()
            self.tile.set_extent(shape(self.new_keys, self.value_size))
            place = self.block_at + self.k_bytes + row_bytes * self.present
            block = shape(pieces(self.new_keys, STEP_LOG) << STEP_LOG, row_bytes)
            self.tile.load_tiles(place, self.v + self.v_stride * self.first_new, block)
            self.present += self.new_keys
            self.loaded = max(self.loaded, self.first_new + self.new_keys)

    def _owe_product(self) -> None:
        """Notes this step's P V, which the array does after the next step's scores."""
        self.owed_v = self.block_at + self.k_bytes
        self.state = self.owed_p = self.p_at
        self.owed_keys = self.step_keys
        self.owed_start = self.start
        self.owed_out = self.out_at
        if rarely(self.is_cramped):
            self.v_block = self.v + self.v_stride * self.start
            self.v_keys = self.block_keys
        self.owed_rows = 0  # To store.
        if rarely(self.left <= self.block):
            self.owed_rows = self.rows
            self.owed_result = self.out + self.out_stride * self.row

    def _describe_v(self) -> None:
        self.tile.set_load_stride(self.v_stride)
        self.tile.set_tile_height(STEP_LOG)
        self.tile.set_tile_width(0)

    def _load_mask(self) -> None:
        """The tile reads one fragment a row if that covers the keys, so a short block's rows are cut."""
        place = self.q_at + (self.q_tiles << OPERAND_LOG)
        row_bytes = pieces(self.step_keys, MASK_KEYS_LOG) << STRIP_LOG
        self.tile.set_load_stride(self.mask_stride)
        self.tile.set_tile_height(0)
        self.tile.set_tile_width(0)
        self.tile.set_extent(shape(self.rows, row_bytes))
        self.tile.load_tiles(place, self.mask + self.mask_stride * self.row + self.mask_offset, shape(STRIP, row_bytes))
        self.tile.set_mask(place)

    def _accumulate(self) -> None:
        self.tile.set_a_format(P_FORMAT)
        self.tile.set_b_format(self.v_format)
        self.tile.set_b_transposed(0)
        self.tile.set_steps(pieces(self.owed_keys, STEP_LOG))
        self.tile.set_pitch(self.out_tiles)
        if rarely(self.is_cramped):
            self._accumulate_singly()
        elif self.owed_start:
            self._rescale_and_add()
        else:
            self.tile.set_columns(self.out_tiles)
            self.tile.multiply_tiles(self.owed_p + STATE_BYTES, self.owed_v, self.owed_out, zero=1)
        if rarely(self.owed_rows):
            self._store()

    def _rescale_and_add(self) -> None:
        """Half of what is left at a time, so that the array can start on one piece while the next is being rescaled.

        Single tiles go best side by side, since neighbours lie in different banks. But many pieces would fill the
        queues, and keep the loads from running ahead.
        """
        p = self.owed_p + STATE_BYTES
        out = self.owed_out
        v = self.owed_v
        left = self.out_tiles
        while left:
            columns = pieces(left, 1)
            self.tile.set_columns(columns)
            self.tile.rescale(out, self.owed_p, columns)
            self.tile.multiply_tiles(p, v, out)
            out += columns << C_LOG
            v += columns << OPERAND_LOG
            left -= columns

    def _store(self) -> None:
        """In pieces, so that the bus can start on one while the next is being normalised."""
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(2)
        out = self.owed_out
        left = self.value_size << 2
        while left > 0:
            row_bytes = min(left, self.stored_bytes)
            columns = pieces(row_bytes, C_LOG - STRIP_LOG)
            self.tile.normalize(out, self.owed_p, columns)
            self.tile.set_extent(shape(self.owed_rows, row_bytes))
            self.tile.store_tiles(out, self.owed_result, shape(STRIP, columns << C_LOG - STRIP_LOG))
            out += row_bytes << STRIP_LOG
            self.owed_result += row_bytes
            left -= row_bytes

    def _score_singly(self) -> None:
        self.tile.set_load_stride(self.k_stride)
        self.tile.set_steps(1)
        self.tile.set_columns(1)
        key = 0
        while key < self.step_keys:
            scores = self.scores_at + (key << C_LOG - STRIP_LOG)
            row = self.k + self.k_stride * (self.start + key)
            depth = 0
            while depth < self.head_size:
                q = self.q_at + (depth << STRIP_LOG)
                b = self.single_at = self.single_at ^ 1 << OPERAND_LOG
                self.tile.set_extent(shape(min(self.block_keys - key, STRIP), min(self.head_size - depth, TILE_K)))
                self.tile.load_tiles(b, row + depth, shape(STRIP, TILE_K))
                if depth:
                    self.tile.multiply_tiles(q, b, scores)
                else:
                    self.tile.bwgmma_zero(q, b, scores)
                depth += TILE_K
            key += STRIP

    def _accumulate_singly(self) -> None:
        if self.owed_start:
            self.tile.rescale(self.owed_out, self.owed_p, self.out_tiles)
        self._describe_v()
        self.tile.set_steps(1)
        self.tile.set_columns(1)
        column = 0
        while column < self.out_tiles:
            out = self.owed_out + (column << C_LOG)
            offset = column << STRIP_LOG
            key = 0
            while key < self.owed_keys:
                p = self.owed_p + STATE_BYTES + (key << STRIP_LOG)
                b = self.single_at = self.single_at ^ 1 << OPERAND_LOG
                self.tile.set_extent(shape(min(self.v_keys - key, TILE_K), min(self.value_size - offset, FRAGMENT)))
                self.tile.load_tiles(b, self.v_block + self.v_stride * key + offset, shape(TILE_K, FRAGMENT))
                if self.owed_start | key:
                    self.tile.multiply_tiles(p, b, out)
                else:
                    self.tile.bwgmma_zero(p, b, out)
                key += TILE_K
            column += 1
