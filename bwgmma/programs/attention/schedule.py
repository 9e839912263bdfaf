"""The schedule of attention, which the sequencer runs.

A *step* takes a strip of 16 queries against one block of keys. The array does a step's scores before the last step's
P V, which leaves softmax a whole step to finish. A *band* is one strip or, where there is room, a *pair* that shares
a pass over K and V. With few queries, a strip holds those of several heads that share K and V.

The branches favour a strip's last step. It is often short, and the array then waits for the sequencer.
"""

from dataclasses import dataclass

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.tile.constants import FRAGMENT, MOST_KEYS, SMEM_BASE, STATE_BYTES
from bwgmma.model.tile.requests import shape
from bwgmma.model.tile.vector_modes import mode
from bwgmma.programs.gemm.schedule import STEP_LOG, STRIP, STRIP_LOG
from bwgmma.programs.job import Job, pieces, rarely

OPERAND_LOG, C_LOG, MASK_KEYS_LOG = 9, 10, 7  # Of a tile's bytes in FP8 and in FP32, and of the keys in a fragment.
P_FORMAT, SUM_FORMAT = E4M3.port_code, FP32.port_code
NARROW = mode(y_bf16=1)
FEW_QUERIES = STRIP // 2
# The sequencer cannot divide. Nibble n is how many more heads of n + 1 queries fit a strip.
MORE_HEADS = sum(STRIP // (n + 1) - 1 << 4 * n for n in range(FEW_QUERIES))


def _bit(place: int) -> int:
    """`2 ** place` as a word, and 1 below place 0. The difference of two sets the bits between them."""
    return 0 if place >= 32 else 1 << max(0, place)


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
    block: int
    tmem_bytes: int
    smem_bytes: int
    group: int = 1  # Of heads that share K and V, whose head strides lead from one group to the next.
    in_group: int = 0  # The first head's place in its group. With a batch it is 0, and `heads` are whole groups.
    window: int = 0  # Unless it is 0, a query sees only its last so many keys. Then `diagonal` <= `keys` - `queries`.
    out_bf16: int = 0
    zeros: int = 0  # With a window, the address of a fragment of zeros.
    earlier_queries: int = 0  # Those that other jobs have taken, which may see keys before this one's window.

    def run(self) -> None:
        self.block = min(self.block, self.keys)
        self.mask_row = self.most_heads = self.skipped = self.unseen = 0
        if rarely(self.group > 1 and self.queries <= FEW_QUERIES):
            self.most_heads = (MORE_HEADS >> (self.queries - 1 << 2) & 15) + 1
            self.mask_row = pieces(self.block, MASK_KEYS_LOG) << STRIP_LOG
        self.span = self.keys  # The most keys that a band needs.
        if rarely(self.window):
            self._skip_hidden_blocks()
        self._prepare()
        self._lay_out_tmem()
        self._lay_out_smem()
        self.out_log = 2 - self.out_bf16  # Of an element's bytes.
        stored_tiles = self.out_tiles if self.most_heads else pieces(self.out_tiles, 1)  # Each head takes a store.
        self.stored_bytes = stored_tiles << STRIP_LOG << self.out_log
        self.owed_keys = self.owed_v = self.state = self.other_state = 0
        self.head = self.key_head = self.top = self.loaded = self.q_loaded = 0
        self.head_rows = self.queries + (STRIP - 1) & -STRIP
        self.begins_band = 1
        while True:
            if self.batch:
                self._find_step()
                self._score()
                self._describe_softmax()
                if self.has_room:
                    self._early_softmax()
                if self.left <= self.block:
                    self._fetch_q_ahead()
            if self.owed_keys:
                self._accumulate()
            if rarely(not self.batch):
                break
            if rarely(not self.has_room):  # The last step had the buffer of P, or that of V, until now.
                self._load_v()
                self._late_softmax()
            self._owe_product()
            self._pass_step()

    def _set_constants(self) -> None:
        """These settings never change. They follow a load of Q, so that they do not delay the job's first loads."""
        self.tile.set_c_format(SUM_FORMAT)
        self.tile.set_store_stride(self.out_stride)
        self.tile.set_boost(1)
        self._set_scale()

    def _set_scale(self) -> None:
        self.tile.set_scale(self.scale)

    def _prepare(self) -> None:
        """For subclasses, as the next three methods are."""

    def _claim_tmem(self, spare: int) -> int:
        """Returns how many bytes it takes, from address 0 on."""
        return 0

    def _pass_heads_of_others(self) -> None:
        """Moves other operands on by `together` heads."""

    def _pass_member_of_others(self) -> None:
        """And on to the batch's next member."""

    def _skip_hidden_blocks(self) -> None:
        """Those before the first query's window, for which the keys are counted anew."""
        hidden = 0
        last = self.diagonal - self.window + 1 - self.block
        while hidden <= last:
            hidden += self.block
            self.skipped += 1
        self.k += self.k_stride * hidden
        self.v += self.v_stride * hidden
        self.keys -= hidden
        self.diagonal -= hidden
        # The first block may still begin with keys that no query sees.
        self.unseen = self.diagonal - self.window + 1 - self.earlier_queries
        self.span = min(self.keys, self.window + self.block + (2 * STRIP - 2))

    def _lay_out_tmem(self) -> None:
        """The scores, the output, P and Q have two buffers each, or those of them for which there is room."""
        self.q_tiles = pieces(self.head_size, STEP_LOG)
        self.q_shape = shape(STRIP, self.q_tiles << STEP_LOG)
        self.out_tiles = pieces(self.value_size, STRIP_LOG)
        self.chunks = pieces(self.block, STEP_LOG)
        scores = self.chunks << C_LOG + 1
        out = self.out_tiles << C_LOG
        p = (self.chunks << OPERAND_LOG) + STATE_BYTES
        q = (self.q_tiles << OPERAND_LOG) + (self.mask_row << STRIP_LOG)
        spare = self.tmem_bytes - scores - out - p - q
        self.scores_at = self._claim_tmem(spare)
        spare -= self.scores_at
        second_p = p if p <= spare else 0
        spare -= second_p
        second_out = out if second_p and out <= spare else 0
        spare -= second_out
        # A long P V gives softmax time to free the only buffer of scores, so then Q comes first.
        second_scores = scores if scores + (q if self.out_tiles > 4 else 0) <= spare else 0
        second_q = q if q <= spare - second_scores else 0
        self.out_at = self.scores_at + scores + second_scores
        self.q_at = self.out_at + out + second_out
        self.p_at = self.q_at + q + second_q
        # An exclusive or with its toggle takes an address from one buffer to the other.
        self.scores_toggle = self.scores_at ^ self.scores_at + second_scores
        self.out_toggle = self.out_at ^ self.out_at + second_out
        self.q_toggle = self.q_at ^ self.q_at + second_q
        self.p_toggle = self.p_at ^ self.p_at + second_p

    def _lay_out_smem(self) -> None:
        """Each block of K lies before its block of V. The first `kept` keys stay for a group of heads, and the rest
        pass through a ring of two blocks. Where SMEM cannot hold even one, tiles pass through singly.

        As a window moves on, the next block to be kept takes the place of the one that it leaves.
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
        if self.kept < self.span:
            self.kept = max(self.kept - (self.block << 1), 0)
            self.kept_bytes = max(self.kept_bytes - (self.block_bytes << 1), 0)
        self.single_at = SMEM_BASE
        self.ring_at = self.kept_end_at = self.single_at + self.kept_bytes
        self.ring_toggle = self.ring_at ^ self.ring_at + self.block_bytes if self.block_bytes <= room else 0

    def _reach(self, end: int) -> int:
        """The keys that the queries before `end` see. Without any they get one, masked, for the sake of their zeros."""
        return min(self.keys, max(1, end + self.diagonal))

    def _begin_head(self) -> None:
        self.first = 0  # `first` is where the band's first block starts.
        self.first_index = self.skipped
        self.first_at = self.kept_end_at - self.kept_bytes
        self.kept_end = self.kept
        self.together = 1
        if rarely(self.most_heads):
            self.together = min(min(self.heads - self.head, self.group - self.in_group), self.most_heads)

    def _next_place(self, place: int) -> int:
        after = place + self.block_bytes
        if rarely(after == self.kept_end_at):
            after -= self.kept_bytes
        return after

    def _move_window(self) -> None:
        lowest = self.top + self.diagonal - self.window + 1
        while self.first + self.block <= lowest:
            self.first += self.block
            self.first_index += 1
            self.first_at = self._next_place(self.first_at)
            self.loaded = max(self.first, min(self.kept_end, self.loaded))
            self.kept_end += self.block
        if self.first + self.block <= lowest + STRIP:  # The strips of a pair must begin with the same block.
            self.may_pair = 0

    def _find_step(self) -> None:
        if self.begins_band:
            if rarely(not self.top):
                self._begin_head()
            self.may_pair = self.out_toggle
            if rarely(self.window):
                self._move_window()
            self.begins_band = self.is_pair = 0
            self.start = self.first
            self.index = self.first_index
            self.row = self.top
            self.bottom = min(self.queries, self.top + STRIP)
            self.top_reach = self.band_reach = self._reach(self.bottom)
            # With one buffer of Q, a pair loads it at each step, which pays only while it saves loads of K and V.
            at_hand = 0 if self.q_toggle else min(self.loaded, self.kept_end)
            if self.top_reach > at_hand and self.may_pair and self.bottom < self.queries:
                self.is_pair = 1
                self.bottom = min(self.queries, self.bottom + STRIP)
                self.band_reach = self._reach(self.bottom)
            self.block_at = self.first_at
            self.begins_block = 1
        if self.begins_block:
            self.begins_block = 0
            self.block_keys = min(self.keys - self.start, self.block)
            self.present = self.loaded - self.start
            if self.start >= self.kept_end:
                self.present = 0
                self.block_at = self.ring_at = self.ring_at ^ self.ring_toggle
            if rarely(self.start >= self.top_reach):  # Only the second strip reaches this block.
                self._to_other_strip()
        self.left = (self.top_reach if self.row == self.top else self.band_reach) - self.start
        self.step_keys = min(self.block, self.left)
        self.rows = min(self.queries - self.row, STRIP)
        # Keys are loaded as the diagonal reaches them, in whole tiles of V.
        self.new_keys = 0
        self.has_room = self._may_be_early()
        if self.step_keys > self.present and not self.is_cramped:
            self.new_keys = min(pieces(self.step_keys, STEP_LOG) << STEP_LOG, self.block_keys) - self.present
            self.first_new = self.start + self.present
            if rarely(self.block_at + self.k_bytes == self.owed_v and not self.present):
                self.has_room = 0

    def _may_be_early(self) -> int:
        """Whether a step's softmax can be issued before the last step's P V."""
        return self.p_toggle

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
        self.index += 1
        self.block_at = self._next_place(self.block_at)
        self.begins_block = 1
        if self.start < self.band_reach:
            return
        if not self.is_pair:
            self._to_other_strip()
        self.begins_band = 1
        self.top = self.bottom
        if rarely(self.top == self.queries):
            self._pass_head()

    def _pass_head(self) -> None:
        self.top = 0
        self.q_loaded -= self.head_rows
        self.q += self.q_head_stride * self.together
        self.out += self.out_head_stride * self.together
        self._pass_heads_of_others()
        self.head += self.together
        self.in_group += self.together
        if rarely(self.first and self.kept < self.keys):  # The window has left the first keys behind.
            self.loaded = 0
        if self.in_group == self.group:
            self.in_group = self.loaded = 0
            self.key_head += 1
            self.k += self.k_head_stride
            self.v += self.v_head_stride
            self.kept_end_at += self.kept_bytes
            start = SMEM_BASE
            if self.kept < self.keys or self.kept_end_at > start + self.smem_bytes:
                self.kept_end_at = start + self.kept_bytes
        if rarely(self.head == self.heads):
            self.batch -= 1
            self.q += self.q_batch_stride - self.q_head_stride * self.heads
            self.k += self.k_batch_stride - self.k_head_stride * self.key_head
            self.v += self.v_batch_stride - self.v_head_stride * self.key_head
            self.out += self.out_batch_stride - self.out_head_stride * self.heads
            self._pass_member_of_others()
            self.head = self.key_head = 0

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
            self._load_q(self.q_at, self.q, self.row)
            if self.q_toggle or not self.is_pair:  # Otherwise the two strips take turns in one buffer.
                self.q_loaded = self.row + STRIP
            if rarely(self.most_heads):
                self._load_other_heads(self.q_at, TILE_K, self.q, self.q_head_stride, self.q_shape)
            self._set_constants()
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

    def _load_q(self, place: int, head: int, row: int) -> None:
        self.tile.set_load_stride(self.q_stride)
        self.tile.set_extent(shape(min(self.queries - row, STRIP), self.head_size))
        self.tile.load_tiles(place, head + self.q_stride * row, self.q_shape)

    def _load_other_heads(self, place: int, row_bytes: int, source: int, head_stride: int, block: int) -> None:
        """Repeats the last load for the strip's other heads, each into the rows below those of the one before."""
        left = self.together - 1
        while left:
            place += row_bytes * self.queries
            source += head_stride
            self.tile.load_tiles(place, source, block, keep=1)
            left -= 1

    def _fetch_q_ahead(self) -> None:
        """This strip has had its last scores, so both buffers can have later strips, even the next head's."""
        while self.q_toggle and self.q_loaded <= self.row + 2 * STRIP:
            head = self.q
            row = self.q_loaded
            if rarely(row >= self.queries):
                head += self.q_head_stride
                row -= self.head_rows
                if row >= self.queries or self.head + 1 == self.heads or self.most_heads:
                    return
            place = self.q_at
            if rarely(self.q_loaded == self.row + STRIP):
                place ^= self.q_toggle
            self._describe_keys()
            self._load_q(place, head, row)
            self.q_loaded += STRIP

    def _describe_keys(self) -> None:
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(1)

    def _describe_softmax(self) -> None:
        self.tile.set_keys(self.step_keys)
        ahead = self.row + self.diagonal - self.start
        if rarely(self.most_heads):
            self._mask_heads(ahead)
        else:
            self.tile.set_diagonal(min(MOST_KEYS, max(-MOST_KEYS, ahead)))
            if rarely(self.window):
                self.tile.set_window_start(max(-MOST_KEYS, ahead - self.window + 1))
        self._load_mask()

    def _mask_at(self) -> int:
        return self.q_at + (self.q_tiles << OPERAND_LOG)

    def _load_mask(self) -> None:
        """For subclasses."""

    def _mask_heads(self, ahead: int) -> None:
        """The rows of several heads lie on no one diagonal, so a block that is partly hidden needs a mask."""
        width = self.window if self.window else self.diagonal + STRIP
        if ahead >= self.step_keys - 1 and ahead + self.queries <= width:
            self.tile.set_masked(0)
            return
        place = self._mask_at()
        self.tile.set_masked(1)
        self.tile.set_mask(place)
        row_bytes = pieces(self.step_keys, MASK_KEYS_LOG) << STRIP_LOG
        head_bytes = row_bytes * self.queries
        end = place + head_bytes * self.together
        query = 0
        while query < self.queries:
            query += 1
            key = 0
            while key < row_bytes << 3:
                seen = ahead + query - key
                word = _bit(seen) - _bit(seen - width)
                at = place
                while at < end:
                    self.tile.store_word(at, word)
                    at += head_bytes
                place += 4
                key += 32

    def _softmax(self) -> None:
        if rarely(self.start != self.first):
            self.tile.softmax_next(self.scores_at, self.p_at, self.state)
        else:
            self.tile.softmax_first(self.scores_at, self.p_at)

    def _early_softmax(self) -> None:
        self._softmax()
        self._load_v()

    def _late_softmax(self) -> None:
        self._softmax()

    def _load_v(self) -> None:
        if self.new_keys:
            row_bytes = self.out_tiles << STRIP_LOG
            self._describe_v()
            self.tile.set_extent(shape(self.new_keys, self.value_size))
            place = self.block_at + self.k_bytes + row_bytes * self.present
            block = shape(pieces(self.new_keys, STEP_LOG) << STEP_LOG, row_bytes)
            self.tile.load_tiles(place, self.v + self.v_stride * self.first_new, block)
            if rarely(self.first_new < self.unseen):
                self._clear_v(place, self.unseen, block)
            self.present += self.new_keys
            self.loaded = max(self.loaded, self.first_new + self.new_keys)

    def _clear_v(self, place: int, rows: int, block: int) -> None:
        """Zeros for the first rows, since a P of 0 times a NaN is a NaN. The load fills each row up from one byte."""
        self.tile.set_load_stride(0)
        self.tile.set_extent(shape(rows, 1))
        self.tile.load_tiles(place, self.zeros, block, keep=1)

    def _owe_product(self) -> None:
        """Notes this step's P V, which the array does after the next step's scores."""
        self.owed_v = self.block_at + self.k_bytes
        self.state = self.owed_p = self.p_at
        self.owed_keys = self.step_keys
        self.owed_start = self.start - self.first
        self.owed_out = self.out_at
        if rarely(self.is_cramped):  # V is still in global memory.
            self.owed_v = self.v + self.v_stride * self.start
            self.v_keys = self.block_keys
            self.v_unseen = self.unseen - self.start
        self.owed_rows = 0  # To store.
        if self.left <= self.block:
            self.owed_rows = self.rows
            self.owed_heads = self.together
            self.owed_result = self.out + self.out_stride * self.row

    def _describe_v(self) -> None:
        self.tile.set_load_stride(self.v_stride)
        self.tile.set_tile_height(STEP_LOG)
        self.tile.set_tile_width(0)

    def _accumulate(self) -> None:
        self.tile.set_a_format(P_FORMAT)
        self.tile.set_b_format(self.v_format)
        self.tile.set_b_transposed(0)
        self.tile.set_steps(pieces(self.owed_keys, STEP_LOG))
        self.tile.set_pitch(self.out_tiles)
        if rarely(self.is_cramped):
            self._accumulate_singly()
        elif rarely(self.owed_start):
            self._rescale_and_add()
        else:
            self.tile.set_columns(self.out_tiles)
            self.tile.multiply_tiles(self.owed_p + STATE_BYTES, self.owed_v, self.owed_out, zero=1)
        if self.owed_rows:
            self._store()

    def _rescale_and_add(self) -> None:
        """In pieces, so that the array can start on one while the next is being rescaled.

        Single tiles are best, but many would fill the queues, and keep the loads from running ahead.
        """
        p = self.owed_p + STATE_BYTES
        out = self.owed_out
        v = self.owed_v
        left = self.out_tiles
        while left:
            columns = 1 if self.out_tiles <= 4 and self.keys <= self.kept else pieces(left, 1)
            self.tile.set_columns(columns)
            self.tile.rescale(out, self.owed_p, columns)
            self.tile.multiply_tiles(p, v, out)
            out += columns << C_LOG
            v += columns << OPERAND_LOG
            left -= columns

    def _store(self) -> None:
        """In pieces, so that the bus can start on one while the next is being normalised."""
        self.tile.set_tile_height(STRIP_LOG)
        self.tile.set_tile_width(self.out_log)
        out = self.owed_out
        left = self.value_size << self.out_log
        while left > 0:
            row_bytes = min(left, self.stored_bytes)
            columns = pieces(row_bytes >> self.out_log, STRIP_LOG)
            self.tile.normalize(out, self.owed_p, columns)
            if rarely(self.out_log != 2):  # BF16. The record's own field has given up its register.
                self.tile.set_vector_columns(row_bytes >> 1)
                self.tile.vector_map(out, out, NARROW)
            block = shape(STRIP, columns << STRIP_LOG << self.out_log)
            self.tile.set_extent(shape(self.owed_rows, row_bytes))
            self.tile.store_tiles(out, self.owed_result, block)
            if rarely(self.most_heads):
                self._store_other_heads(out, STRIP << self.out_log, self.owed_result, block)
            out += columns << C_LOG
            self.owed_result += row_bytes
            left -= row_bytes

    def _store_other_heads(self, place: int, row_bytes: int, result: int, block: int) -> None:
        left = self.owed_heads - 1
        while left:
            place += row_bytes * self.queries
            result += self.out_head_stride
            self.tile.store_tiles(place, result, block)
            left -= 1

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
        block = shape(TILE_K, FRAGMENT)
        column = 0
        while column < self.out_tiles:
            out = self.owed_out + (column << C_LOG)
            offset = column << STRIP_LOG
            key = 0
            while key < self.owed_keys:
                p = self.owed_p + STATE_BYTES + (key << STRIP_LOG)
                b = self.single_at = self.single_at ^ 1 << OPERAND_LOG
                self.tile.set_extent(shape(min(self.v_keys - key, TILE_K), min(self.value_size - offset, FRAGMENT)))
                self.tile.load_tiles(b, self.owed_v + self.v_stride * key + offset, block)
                if key < self.v_unseen:
                    self._clear_v(b, min(self.v_unseen - key, TILE_K), block)
                    self.tile.set_load_stride(self.v_stride)
                if self.owed_start | key:
                    self.tile.multiply_tiles(p, b, out)
                else:
                    self.tile.bwgmma_zero(p, b, out)
                key += TILE_K
            column += 1
