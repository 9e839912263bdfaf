"""An array that the command line names, with the format and the scales that say which numbers it stands for."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bwgmma import arguments, checkpoints, files
from bwgmma.api.packing import unpack
from bwgmma.checkpoints import ScaledTensor
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, as_floats, holds_codes
from bwgmma.files.archives import Member
from bwgmma.model.formats import FLOAT_FORMATS, FORMATS, FP64, OPERAND_FORMATS

SOURCE = "from"  # Begins the options of a command's only array.
ADDENDS = ("c", "bias")


def add_tensor_options(parser: common.Parser, *names: str) -> None:
    group = parser.add_argument_group("codes and scales", "These say what a file does not say itself.")
    for name in names:
        is_operand = name not in (SOURCE, *ADDENDS)
        whose = "the array" if name == SOURCE else name.upper()
        group.add_argument(
            _format_option(name),
            dest=f"{name}_format",
            choices=common.names(OPERAND_FORMATS if is_operand else FLOAT_FORMATS),
            metavar="FORMAT",
            help=f"the format of {whose}'s codes" + ", or the one to round its numbers to, unscaled" * is_operand,
        )
        group.add_argument(
            f"--{name}-packed", action="store_true", help=f"{whose} holds bytes, as `convert --packed` writes them"
        )
        group.add_argument(
            f"--{name}-scales", metavar="FILE", help=f"{whose}'s scales, or one number; 1 says that it has none"
        )


def _format_option(name: str) -> str:
    return f"--{name}" if name == SOURCE else f"--{name}-format"


def as_number(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None


@dataclass(frozen=True)
class Tensor:
    """A file argument, with the options that describe it."""

    inputs: Inputs
    name: str
    location: str
    fmt: str | None
    is_packed: bool
    named_scales: str | None

    @classmethod
    def of(cls, inputs: Inputs, options: common.Options, name: str, location: str | None = None) -> Self:
        described = (getattr(options, f"{name}_{each}") for each in ("format", "packed", "scales"))
        return cls(inputs, name, location or getattr(options, name), *described)

    @property
    def wide_format(self) -> str | None:
        """The format to round to once the host has applied scales. A narrow one only named the codes."""
        return self.fmt if self.fmt and FORMATS[self.fmt].bits > 8 else None

    def read(self) -> np.ndarray | ScaledTensor:
        stored = self.stored()
        return self.with_scales(stored, self.scales(stored))

    def numbers(self) -> np.ndarray:
        """With any scales applied on the host."""
        found = self.read()
        return found.dequantize() if isinstance(found, ScaledTensor) else found

    def floats(self) -> np.ndarray:
        return as_floats(self.location, self.numbers(), None, _format_option(self.name))

    def stored(self) -> np.ndarray:
        """The array alone, in the format of its codes if that is known."""
        stored, option = self.inputs.read(self.location), _format_option(self.name)
        if self.fmt is None:
            if self.is_packed and (holds_codes(stored) or stored.dtype == FP64.dtype):
                raise ValueError(f"--{self.name}-packed needs {option}")
            return stored
        fmt = FORMATS[self.fmt]
        if self.is_packed and (stored.dtype != fmt.dtype or fmt == FP64):  # Unless the file said so itself.
            values = unpack(arguments.integers(self.location, stored, np.dtype(np.uint8)), fmt.name)
            self.inputs.count(self.location, values.shape, replaces=stored.size)
            return values
        if stored.dtype == np.uint8 and (fmt.storage_bits > 8 or stored.max() >> fmt.bits):
            raise ValueError(
                f"{self.location} holds bytes that are not single codes of {fmt.name}; "
                f"--{self.name}-packed reads what --packed wrote"
            )
        if holds_codes(stored) and not fmt.is_integer:
            return as_floats(self.location, stored, fmt.name, option)
        if self.name in (SOURCE, *ADDENDS) and stored.dtype != fmt.dtype:
            held = common.format_name(stored)
            raise ValueError(f"{self.location} holds {held} numbers, not {fmt.name} codes; leave out {option}")
        return stored

    def scales(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        """All that the array's values depend on, under the names that a checkpoint would give them."""
        member = files.member(self.location)
        first = checkpoints.scale_name(member.name if member else self.name)
        if (number := as_number(self.named_scales)) is not None:
            return {} if number == 1 else {first: np.array(number)}
        found = {name: self.inputs.read_beside(member, name) for name in self._beside(member, stored)} if member else {}
        if self.named_scales:
            found[first] = self.inputs.read(self.named_scales)
            named = files.member(self.named_scales)
            if named and (second := f"{named.name}_2") in named.places and named.name.endswith(checkpoints.SCALE):
                found[f"{first}_2"] = self.inputs.read_beside(named, second)
        return found

    def _beside(self, member: Member, stored: np.ndarray) -> list[str]:
        name, names = member.name, member.places
        may_be_codes = stored.itemsize == 1 or (stored.dtype.kind in "iu" and stored.itemsize < 8)
        beside = checkpoints.companions(name, names)
        if not may_be_codes:  # A number needs no scale, so only what is meant for it raises a doubt.
            beside = [
                each
                for each in beside
                if checkpoints.owner(each, names) == name or checkpoints.role_of(each, name, names)
            ]
        if self.named_scales:
            named = files.member(self.named_scales)
            roles = {each: checkpoints.role_of(each, name, names) for each in beside if not named or each != named.name}
            return [
                each
                for each, role in roles.items()
                if role != "scales" and (role or checkpoints.is_weight(name) or checkpoints.owner(each, names))
            ]
        if unknown := [each for each in beside if not checkpoints.role_of(each, name, names)]:
            raise self._refusal(f"{unknown[0]} lies beside it, and it is not known how to apply that")
        if may_be_codes and member.lacks_shards:
            raise self._refusal("shards of its checkpoint are missing, and may hold its scales")
        is_in_checkpoint = member.is_safetensors and checkpoints.is_weight(name) and ("." in name or len(names) > 1)
        if may_be_codes and is_in_checkpoint and not beside:
            raise self._refusal(f"it is a weight of codes, and there is no {checkpoints.scale_name(name)}")
        return beside

    def with_scales(self, stored: np.ndarray, scales: dict[str, np.ndarray]) -> np.ndarray | ScaledTensor:
        if not scales:
            return stored
        member = files.member(self.location)
        name = member.name if member else self.name
        arrays = scales | {name: stored}
        try:
            found = checkpoints.read(
                name,
                arrays,
                arrays.__getitem__,
                metadata=member.metadata() if member else None,
                block_sizes=member.block_sizes() if member else (),
                may_be_wide=bool(self.named_scales),
            )
        except checkpoints.UnknownFormatError as error:
            raise ValueError(f"{self.location}: {error}; name it with {_format_option(self.name)}") from None
        except (ValueError, TypeError) as error:
            raise self._refusal(str(error)) from None
        assert found is not None
        held = common.format_name(found.codes)
        if self.fmt not in (held, self.wide_format) and found.codes.itemsize == 1:
            raise ValueError(f"{self.location} holds {held} codes with scales; leave out {_format_option(self.name)}")
        as_unpacked = f", and unpacked to {held}" * (found.codes.size > stored.size)
        if not self.named_scales or len(scales) > 1:
            used = " and ".join(each for each in scales if not each.endswith("_shape"))
            common.note(f"{self.location}: scaled by {used}{as_unpacked}")
        self.inputs.count(self.location, found.codes.shape, replaces=stored.size)
        return found

    def _refusal(self, cause: str) -> ValueError:
        option = f"--{self.name}-scales"
        advice = f"; {option} FILE names its scales, and {option} 1 says that it has none"
        return ValueError(f"{self.location}: {cause}{'' if self.named_scales else advice}")
