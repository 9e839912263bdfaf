"""Steps as one chain of jobs, with their weights, buffers and caches in global memory."""

import dataclasses

import numpy as np

from bwgmma.model.formats import BF16, E4M3, FP32, Format
from bwgmma.model.linear import Pairing
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.constants import FRAGMENT, SMEM_BASE
from bwgmma.model.tile.jobs import SEQUENCER_REGISTERS, job_sizes
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Request, issue
from bwgmma.networks.language.steps import EMBEDDED, KEYS_AT_ONCE, LOGITS, AddPositions, Attend, Project, Quantize, Task
from bwgmma.programs.attention import schedule as attention_schedule
from bwgmma.programs.compiler import program_of
from bwgmma.programs.job import Job
from bwgmma.programs.layout import Image, Matrix, fp32_bits
from bwgmma.programs.linear import schedule as linear_schedule
from bwgmma.programs.linear.record import ABSENT, check_room
from bwgmma.programs.quantize import schedule as quantize_schedule
from bwgmma.programs.quantize.record import shared_by_all_rows

ZEROS = np.zeros(FRAGMENT, np.uint8)


def _row(matrix: Matrix, row: int) -> int:
    return matrix.address + row * matrix.stride


def _from_row(matrix: Matrix, row: int) -> Matrix:
    return matrix._replace(address=_row(matrix, row))


class Chain:
    """One sequence of up to `capacity` tokens. No pass may have more of them than the `first`, which lays out `image`.

    `rows` are that pass's rows of the embedding.
    """

    def __init__(self, config: TileConfig, first: list[Task], rows: np.ndarray, capacity: int) -> None:
        check_room(config, "a language model", 32, 8)
        self._config, self._capacity, self.image = config, capacity, Image()
        self.buffers = {EMBEDDED: self.image.place_numbers(rows)}
        self._constants: dict[int, Matrix] = {}  # By the identity of the steps' arrays.
        jobs = [job for _, job in self.jobs(first)]
        self._programs = {kind: self.image.place_program(kind) for kind in dict.fromkeys(map(type, jobs))}
        self._records = self.image.reserve((1, len(jobs), 4 * SEQUENCER_REGISTERS))
        if self.image.end > SMEM_BASE:
            raise ValueError(f"this run needs {self.image.end:,} bytes, past the {SMEM_BASE:,} that the tile reaches")

    def jobs(self, tasks: list[Task]) -> list[tuple[Task, Job]]:
        jobs: list[tuple[Task, Job]] = []
        for task in tasks:
            match task.step:
                case AddPositions():
                    records = [self._add_positions(task.step, task.tokens)]
                case Quantize():
                    records = self._quantize(task.step, task.tokens, task.skipped, jobs[-1][1] if jobs else None)
                case Project():
                    records = [self._project(task.step, task.tokens)]
                case _:
                    assert isinstance(task.step, Attend)
                    records = [self._attend(task.step, task.tokens)]
            jobs += [(task, record) for record in records]
        return jobs

    def write_jobs(self, memory: GlobalMemory, jobs: list[Job]) -> Request:
        """Returns the instruction that starts them all."""
        following = 0, 0, 0
        for n, job in reversed(list(enumerate(jobs))):
            links = dict(zip(("next_record", "next_program", "next_sizes"), following, strict=True))
            record, at = program_of(type(job)).record(dataclasses.replace(job, **links)), _row(self._records, n)
            memory.write(at, np.array(record, "<u4"))
            following = at, self._programs[type(job)], job_sizes(len(record), len(program_of(type(job)).words))
        return issue("run_job", *following)

    def write_rows(self, memory: GlobalMemory, rows: np.ndarray) -> None:
        for n, row in enumerate(rows):
            memory.write(_row(self.buffers[EMBEDDED], n), row)

    def read_logits(self, memory: GlobalMemory, head: Task) -> np.ndarray:
        assert isinstance(head.step, Project)
        return self.buffers[LOGITS].read(memory).view(np.float32)[0, : len(head.tokens), : len(head.step.codes)].copy()

    def _buffer(self, name: str, rows: int, columns: int, fmt: Format) -> Matrix:
        if name not in self.buffers:
            self.buffers[name] = self.image.reserve((1, rows, columns * fmt.dtype.itemsize))
        return self.buffers[name]

    def _constant(self, values: np.ndarray | None, *, by_position: bool = False) -> Matrix:
        if values is not None and id(values) not in self._constants:
            self._constants[id(values)] = self.image.place_numbers(values[: self._capacity] if by_position else values)
        return ABSENT if values is None else self._constants[id(values)]

    def _linear(self, a: Matrix, b: Matrix, c: Matrix, d: Matrix, **fields: int) -> linear_schedule.Linear:
        for name, each in zip("abcd", (a, b, c, d), strict=True):
            fields |= {name: each.address, f"{name}_stride": each.stride}
        return linear_schedule.Linear(tmem_bytes=self._config.tmem_bytes, smem_bytes=self._config.smem_bytes, **fields)

    def _from_position(self, table: np.ndarray, tokens: range) -> Matrix:
        return _from_row(self._constant(table, by_position=True), tokens.start)

    def _add_positions(self, step: AddPositions, tokens: range) -> Job:
        m, n = len(tokens), step.table.shape[1]
        c, d = self._from_position(step.table, tokens), self._buffer(step.target, m, n, BF16)
        return self._linear(self.buffers[step.source], ABSENT, c, d, m=m, n=n, k=0, d_format=BF16.port_code)

    def _quantize(self, step: Quantize, tokens: range, skipped: int, before: Job | None) -> list[Job]:
        x, rows, group, norm = self.buffers[step.source], len(tokens), step.group or step.columns, step.norm
        codes = self._buffer(step.target, rows, step.columns, E4M3)
        scales = self._buffer(f"scales of {step.target}", -(-step.columns // group), rows, FP32)
        maxima = self._buffer(f"maxima for {step.target}", 1, rows, FP32)
        record = quantize_schedule.Quantize(
            x=_row(x, skipped),
            codes=codes.address,
            scales=scales.address,
            x_stride=x.stride,
            codes_stride=codes.stride,
            scales_stride=scales.stride,
            rows=rows,
            columns=step.columns,
            group=group,
            x_bf16=1,
            inverse_largest=fp32_bits(1 / E4M3.largest),
            tmem_bytes=self._config.tmem_bytes,
        )
        if norm:
            record.weight, record.bias = self._constant(norm.weight).address, self._constant(norm.bias).address
            record.epsilon, record.inverse_columns = fp32_bits(norm.epsilon), fp32_bits(1 / step.columns)
        # A layer finds its rows' maxima in the shadow of its products, which saves this job a sweep.
        follows_layer = isinstance(before, linear_schedule.Linear) and before.d == record.x and before.m == rows
        if follows_layer and rows <= linear_schedule.MOST_ROWS_WITH_MAXIMA and not step.group and not record.bias:
            assert isinstance(before, linear_schedule.Linear)
            before.maxima = record.maxima = maxima.address
            before.maxima_weights = record.weight
        if step.is_shared:
            return [*shared_by_all_rows(record, self._buffer(f"row scales of {step.target}", 1, rows, FP32).address)]
        return [record]

    def _project(self, step: Project, tokens: range) -> Job:
        m, (n, k) = len(tokens), step.codes.shape
        a_scales, b_scales = self.buffers[f"scales of {step.source}"], self._constant(step.scales)
        c = self.buffers[step.residual] if step.residual else ABSENT
        destinations = self._destinations(step, tokens)
        record = self._linear(
            self.buffers[step.source],
            self._constant(step.codes),
            c if step.angles is None else self._from_position(step.angles, tokens),
            destinations[0],
            m=m,
            n=n,
            k=k,
            d_format=step.result.port_code,
            b_transposed=1,
            c_bf16=1,
            a_scales=a_scales.address,
            b_scales=b_scales.address,
            a_scales_stride=a_scales.stride,
            b_scales_stride=b_scales.stride,
            is_blocked=int(len(step.scales) > 1),
            is_coarse=int(step.is_coarse),
            bias=self._constant(step.bias).address,
            activation=step.activation,
            pairing=step.pairing,
            rotated=step.rotated,
            angle_columns=step.residual_columns if step.angles is None else step.angles.shape[1],
        )
        if step.cached_from:
            record.split = step.cached_from
            record.second_d, record.second_stride = destinations[1].address, destinations[1].stride
        return record

    def _destinations(self, step: Project, tokens: range) -> list[Matrix]:
        """Where the result's columns go: to the step's target, to the layer's cache, or to one and then the other."""
        columns = len(step.codes) // 2 if step.pairing is Pairing.GATED else len(step.codes)
        own = columns if step.cached_from is None else step.cached_from
        places = [self._buffer(step.target, len(tokens), own, step.result)] if own else []
        if own < columns:
            cache = self._buffer(f"cache {step.layer}", self._capacity, columns - own, E4M3)
            places.append(_from_row(cache, tokens.start))
        return places

    def _attend(self, step: Attend, tokens: range) -> Job:
        q, cache = self.buffers[step.source], self.buffers[f"cache {step.layer}"]
        out = self._buffer(step.target, len(tokens), step.heads * step.value_size, BF16)
        return attention_schedule.Attention(
            q=q.address,
            k=cache.address,
            v=cache.address + step.key_heads * step.key_size,
            out=out.address,
            q_stride=q.stride,
            k_stride=cache.stride,
            v_stride=cache.stride,
            out_stride=out.stride,
            q_head_stride=step.key_size,
            k_head_stride=step.key_size,
            v_head_stride=step.value_size,
            out_head_stride=step.value_size * BF16.dtype.itemsize,
            batch=1,
            heads=step.heads,
            group=step.heads // step.key_heads,
            queries=len(tokens),
            keys=tokens.stop,
            head_size=step.key_size,
            value_size=step.value_size,
            q_format=E4M3.port_code,
            k_format=E4M3.port_code,
            v_format=E4M3.port_code,
            out_bf16=1,
            scale=fp32_bits(step.scale),
            diagonal=tokens.start,
            window=step.window or 0,
            zeros=self._constant(ZEROS if step.window else None).address,
            block=min(KEYS_AT_ONCE, tokens.stop),
            tmem_bytes=self._config.tmem_bytes,
            smem_bytes=self._config.smem_bytes,
        )
