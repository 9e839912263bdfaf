"""Attention with a mask, a bias or both. Each has a program of its own, which keeps the plain one short."""

from dataclasses import dataclass

from bwgmma.model.tile.constants import MOST_KEYS
from bwgmma.model.tile.requests import shape
from bwgmma.model.tile.vector_modes import Operand, mode
from bwgmma.programs.attention.schedule import C_LOG, MASK_KEYS_LOG, Attention
from bwgmma.programs.gemm.schedule import STRIP, STRIP_LOG
from bwgmma.programs.job import pieces, rarely

BIAS_AT = 0
ADD_EACH, ADD_ONE_ROW = (mode(factor=Operand.CONSTANT, addend=kind) for kind in (Operand.EACH, Operand.COLUMN))
TILE_BYTES, TILE_ROW_LOG = 1 << C_LOG, C_LOG - STRIP_LOG


@dataclass(kw_only=True)
class MaskedAttention(Attention):
    """With few queries in a group, the mask must also hide all that the diagonal and the window do."""

    mask: int  # Dense bits [heads in all, queries, blocks, keys up to whole fragments].
    mask_stride: int

    def _prepare(self) -> None:
        self.mask_row = pieces(self.block, MASK_KEYS_LOG) << STRIP_LOG
        self.mask_head_stride = self.mask_stride * self.queries

    def _mask_heads(self, ahead: int) -> None:
        """The given mask serves."""

    def _load_mask(self) -> None:
        """The tile reads one fragment a row if that covers the keys, so a short block's rows are cut."""
        place = self._mask_at()
        source = self.mask + self.mask_stride * self.row + self.index * self.mask_row
        row_bytes = pieces(self.step_keys, MASK_KEYS_LOG) << STRIP_LOG
        block = shape(STRIP, row_bytes)
        self.tile.set_load_stride(self.mask_stride)
        self.tile.set_tile_height(0)
        self.tile.set_tile_width(0)
        self.tile.set_extent(shape(self.rows, row_bytes))
        self.tile.load_tiles(place, source, block)
        if rarely(self.most_heads):
            self._load_other_heads(place, row_bytes, source, self.mask_head_stride, block)
        self.tile.set_masked(1)
        self.tile.set_mask(place)
        if rarely(self.left <= self.block and self.row + STRIP >= self.queries):
            self.mask += self.mask_head_stride * self.together


@dataclass(kw_only=True)
class BiasedAttention(Attention):
    """The vector unit turns the scores into `scores * scale + bias`, as many at a time as TMEM has room for."""

    bias: int  # FP32 [batch, heads, queries, blocks, keys up to whole fragments]. Any stride may be 0.
    bias_stride: int
    bias_head_stride: int
    bias_batch_stride: int

    def _claim_tmem(self, spare: int) -> int:
        """If all rows of a strip have the same bias, one is loaded."""
        self.has_one_row = 0
        size = max(TILE_BYTES, min(spare & -TILE_BYTES, self.chunks << C_LOG + 1))
        self.bias_keys = size >> TILE_ROW_LOG
        if not (self.bias_stride or (self.most_heads and self.bias_head_stride)):
            self.has_one_row = 1
            self.bias_keys = MOST_KEYS
            size = TILE_BYTES
        return size

    def _set_scale(self) -> None:
        """Softmax keeps its scale of 1."""
        self.tile.set_factor(self.scale)
        self.tile.set_addend(BIAS_AT)

    def _may_be_early(self) -> int:
        """The vector unit works in order, and the array is waiting for it to rescale."""
        return 0

    def _early_softmax(self) -> None:
        """Never reached, and left empty to keep the program short."""

    def _late_softmax(self) -> None:
        source = self.bias + self.bias_stride * self.row + ((self.block + 3 & -4) << 2) * self.index
        self.tile.set_load_stride(self.bias_stride)
        self.tile.set_tile_width(2)
        done = 0
        while done < self.step_keys:
            keys = min(self.bias_keys, self.step_keys - done)
            scores = self.scores_at + (done << TILE_ROW_LOG)
            self.tile.set_vector_columns(keys)
            self.tile.vector_map(scores, scores, self._load_bias(source + (done << 2), keys))
            done += keys
        self._softmax()

    def _load_bias(self, source: int, keys: int) -> int:
        """Returns the mode that adds it."""
        height_log = STRIP_LOG
        rows = self.rows
        if self.has_one_row:
            height_log = 0
            rows = 1
        block = shape(1 << height_log, pieces(keys, STRIP_LOG) << TILE_ROW_LOG)
        self.tile.set_tile_height(height_log)
        self.tile.set_extent(shape(rows, keys << 2))
        self.tile.load_tiles(BIAS_AT, source, block)
        if self.has_one_row:
            return ADD_ONE_ROW
        self._load_other_heads(BIAS_AT, 1 << TILE_ROW_LOG, source, self.bias_head_stride, block)
        return ADD_EACH

    def _pass_heads_of_others(self) -> None:
        self.bias += self.bias_head_stride * self.together

    def _pass_member_of_others(self) -> None:
        self.bias += self.bias_batch_stride - self.bias_head_stride * self.heads


@dataclass(kw_only=True)
class MaskedBiasedAttention(MaskedAttention, BiasedAttention):
    pass
