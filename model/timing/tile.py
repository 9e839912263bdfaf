"""The tile in time: its front end, which feeds the engines in order, and the events between them.

It follows instructions and bursts, not cycles. Each starts as soon as the rules of rtl/tile/frontend/ allow.
"""

import operator
from collections import deque
from collections.abc import Iterable
from math import inf

import numpy as np

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import fragments
from bwgmma.model.tile.jobs import WORDS_A_FRAGMENT
from bwgmma.model.tile.memory import PAGE
from bwgmma.model.tile.registers import ENGINES
from bwgmma.model.timing import latencies
from bwgmma.model.timing.bursts import Rows, bursts_of
from bwgmma.model.timing.bus import READ, Copy, bus_for
from bwgmma.model.timing.commands import commands_of
from bwgmma.model.timing.engines import PACING, Array, Copier, Engine, Entry, Pipeline, Scalar, to_first_burst
from bwgmma.model.timing.memories import Timing
from bwgmma.model.timing.program import Issue

FULL_DEPTHS = {"array": 6, "load": 4, "store": 4, "softmax": 2, "vector": 4, "scalar": 2}
CORE_STAGES = 4  # Of the sequencer.
BETWEEN_ISSUES = 2
AT_REST = 4  # From the last instruction's end until the next job's fetch starts.
OF_ENGINES = [(name, figure) for name in ENGINES for figure in ("busy", "working", "moved")]
TALLY = ("cycles", "sequencing", *map("_".join, OF_ENGINES))
_NOW = operator.attrgetter("now")


def depths(config: TileConfig) -> dict[str, int]:
    """The instructions that each engine holds, waiting or under way."""
    each = FULL_DEPTHS.copy() if config.is_fast else dict.fromkeys(FULL_DEPTHS, 2)
    return each | {"array": each["array"] + config.is_narrow, "vector": each["vector"] << config.vector}


class _Fetch:
    """It listens to the bus for the end of a job's words."""

    end = 0

    def begins(self, first_beat: int) -> None:
        pass

    def ends(self, last_beat: int, answer: int) -> None:
        self.end = answer


class TimedTile:
    """One job, from the cycle `start`. Call `fetch`, then `issue` as often as you like, and then `drain`."""

    def __init__(self, config: TileConfig, memory: Timing, start: int) -> None:
        self._config, depth = config, depths(config)
        self._bus, self._is_paced = bus_for(memory), config.fpga
        array = Array(config, depth["array"])
        load, store = (Copier(config, depth[name], self._bus, is_store=name == "store") for name in ("load", "store"))
        softmax, vector = Pipeline(config, depth["softmax"]), Pipeline(config, depth["vector"])
        engines = array, load, store, softmax, vector, Scalar(config, depth["scalar"])
        self._engines: dict[str, Engine] = dict(zip(ENGINES, engines, strict=True))
        self._walkers = array, store, softmax, vector, load
        # In the order of their ports' priority. A store only reads TMEM, and a load only writes it.
        store.rivals, softmax.rivals, vector.rivals = (array,), (array, store), (array, store, softmax)
        load.rivals, array.rivals = (array, softmax, vector), (load,)
        if config.is_narrow:
            for each in self._walkers:
                each.rivals = [other for other in self._walkers if other is not each]
        self._reached = start  # The cycle of the last dispatch, and at last the job's end.
        self._sequencing = 0  # The cycles in which the sequencer has run words.
        self._executed = 0  # The cycle of its last ISSUE.
        self._may_issue = 0
        self._accepted = 0  # The cycle in which a paced decoder last took an instruction.
        self._stalls: deque[tuple[int, int]] = deque()  # From when to when the decoder stands still.
        self._command = commands_of(config)

    def fetch(self, record: int, record_words: int, program: int, program_words: int) -> None:
        """From these addresses. The record goes to the registers a word a cycle."""
        start, fetched = self._reached + 1 + to_first_burst(self._config), _Fetch()
        for address, words, pause in ((record, record_words, WORDS_A_FRAGMENT - 1), (program, program_words, 0)):
            bursts = bursts_of(Rows(1, fragments(4 * words), 0, True), address % PAGE)
            slowed = tuple((at, beats, made, beats * pause) for at, beats, made, _ in bursts)
            self._bus.copies[READ].append(Copy(address - address % PAGE, slowed, start, fetched))
            start += len(bursts)
        while self._bus.serve(inf):
            pass
        self._may_issue = fetched.end + 1
        self._executed = fetched.end - fragments(4 * program_words) + CORE_STAGES

    def issue(self, issues: Iterable[Issue]) -> None:
        for gaps, kind, places, address in issues:
            arrives = self._decode(gaps)
            command = self._command(kind, places)
            self._dispatch(Entry(self._engines[command.engine], command, address), arrives)

    def tally(self) -> np.ndarray:
        """The figures that TALLY names, so far."""
        of_engines = (getattr(self._engines[name], figure) for name, figure in OF_ENGINES)
        return np.array([self._reached, self._sequencing, *of_engines])

    def drain(self, gaps: list[int]) -> None:
        """`gaps` lead up to the job's END."""
        if gaps[:-1]:
            self._reached = self._decode(gaps[:-1])
        while any(each.recent and each.recent[-1].done is None for each in self._engines.values()):
            self._step()
        last_done = max(each.last_done for each in self._engines.values())
        self._reached = max(last_done, self._reached, self._executed + gaps[-1]) + AT_REST

    def _decode(self, gaps: list[int]) -> int:
        """Takes some settings and an instruction through the decoder. Returns when the last reaches its end.

        All stages stall together, so each stall that begins before an instruction is through delays it in full.
        """
        self._sequencing += sum(gaps)
        if self._is_paced:
            return self._decode_paced(gaps)
        stalls, executed, may_issue, arrives = self._stalls, self._executed, self._may_issue, 0
        for gap in gaps:
            executed = max(executed + gap, may_issue)
            accepted = executed + 1
            while stalls and stalls[0][0] <= accepted:
                accepted = max(accepted, stalls.popleft()[1])
            may_issue = max(accepted + 1, executed + BETWEEN_ISSUES)
            arrives = accepted + latencies.DECODER
            for start, end in stalls:
                arrives += end - start
        self._executed, self._may_issue = executed, may_issue
        return arrives

    def _decode_paced(self, gaps: list[int]) -> int:
        """In the FPGA style a register lies before the decoder, which stalls for its last stages and for dispatch."""
        stalls, arrives = self._stalls, 0
        for gap in gaps:
            if arrives:
                stalls.append((arrives, arrives + PACING))
            self._executed = max(self._executed + gap, self._may_issue)
            self._may_issue = max(self._executed, self._accepted) + BETWEEN_ISSUES
            self._accepted = self._decoder_moves(self._may_issue)
            while stalls and stalls[0][1] <= self._accepted:
                stalls.popleft()
            lingers = self._decoder_moves(self._accepted + 1) + 1
            stalls.append((lingers, lingers + PACING))
            arrives = self._decoder_moves(lingers) + 1
        return arrives

    def _decoder_moves(self, cycle: int) -> int:
        """The first cycle from this one on in which it does."""
        for start, end in self._stalls:
            if start <= cycle < end:
                cycle = end
        return cycle

    def _dispatch(self, entry: Entry, arrives: int) -> None:
        engine, goes, is_paced = entry.engine, arrives, self._is_paced
        if len(engine.recent) == engine.recent.maxlen:
            while engine.recent[0].done is None:
                self._step()
            goes = max(goes, engine.recent[0].done + 1)
        if goes > arrives or is_paced:
            self._stalls.append((arrives, goes + PACING * is_paced))
        self._reached = goes + is_paced
        entry.ready = self._reached + 1 + is_paced
        for other in self._engines.values():
            if other is not engine or not engine.keeps_order:
                entry.wait_for_conflicts(other.recent, self._reached)
        engine.add(entry)

    def _step(self) -> None:
        """Lets whichever is furthest behind in time go on: the bus, or an engine's walk through TMEM."""
        walker = min(self._walkers, key=_NOW)
        if not self._bus.serve(walker.now):
            walker.advance()
