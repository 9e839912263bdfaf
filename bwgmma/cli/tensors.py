"""An array that the command line names, with the format and the scales that say which numbers it stands for."""

import numpy as np

from bwgmma import arguments, checkpoints, files
from bwgmma.api.packing import unpack
from bwgmma.api.quantized import Quantized
from bwgmma.checkpoints import naming
from bwgmma.checkpoints.scales import UnknownFormatError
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


class Tensor:
    """A file argument, read with the options that describe it. `given` is what its files hold.

    With `for_gemm`, a file of scales that an option names is left as it is, since `gemm` has its own shapes for those.
    """

    def __init__(self, inputs: Inputs, name: str, location: str = "", *, for_gemm: bool = False) -> None:
        self.name, self.location = name, location or getattr(inputs.options, name)
        self.format_option = _format_option(name)
        self.named_format: str | None = getattr(inputs.options, f"{name}_format")
        self.named_scales: str | None = getattr(inputs.options, f"{name}_scales")
        self.member = files.member(self.location)
        self._inputs = inputs

        stored = self._stored()
        scales = self._scales(stored)
        self.has_second_scale = len(scales) > 1
        is_named_file = self.named_scales and as_number(self.named_scales) is None
        if not scales or (for_gemm and is_named_file and not self.has_second_scale):
            self.given = Quantized(stored, next(iter(scales.values()), None))
        else:
            self.given = self._with_scales(stored, scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.given.codes.shape

    @property
    def has_scales(self) -> bool:
        return self.given.recipe is not None or self.given.scales is not None

    @property
    def wide_format(self) -> str | None:
        """The format to round to once the host has applied scales. A narrow one only named the codes."""
        return self.named_format if self.named_format and FORMATS[self.named_format].bits > 8 else None

    def numbers(self) -> np.ndarray:
        """With any scales applied on the host."""
        return self.given.dequantize() if self.has_scales else self.given.codes

    def floats(self) -> np.ndarray:
        return as_floats(self.location, self.numbers(), None, self.format_option)

    def _stored(self) -> np.ndarray:
        """The array alone, in the format of its codes if that is known."""
        stored, option = self._inputs.read(self.location), self.format_option
        is_packed = getattr(self._inputs.options, f"{self.name}_packed")
        if self.named_format is None:
            if is_packed and (holds_codes(stored) or stored.dtype == FP64.dtype):
                raise ValueError(f"--{self.name}-packed needs {option}")
            return stored
        fmt = FORMATS[self.named_format]
        if is_packed and (stored.dtype != fmt.dtype or fmt == FP64):  # Unless the file said so itself.
            values = unpack(arguments.integers(self.location, stored, np.dtype(np.uint8)), fmt.name)
            self._inputs.count(self.location, values.shape, replaces=stored.size)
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

    def _scales(self, stored: np.ndarray) -> dict[str, np.ndarray]:
        """All that the array's values depend on, under the names that a checkpoint would give them."""
        member, inputs = self.member, self._inputs
        first = naming.scale_name(member.name if member else self.name)
        if (number := as_number(self.named_scales)) is not None:
            return {} if number == 1 else {first: np.array(number)}
        found = {name: inputs.read_beside(member, name) for name in self._beside(member, stored)} if member else {}
        if self.named_scales:
            found[first] = inputs.read(self.named_scales)
            named = files.member(self.named_scales)
            if named and (second := f"{named.name}_2") in named.places and named.name.endswith(naming.SCALE):
                found[f"{first}_2"] = inputs.read_beside(named, second)
        return found

    def _beside(self, member: Member, stored: np.ndarray) -> list[str]:
        name, names = member.name, member.places
        may_be_codes = stored.itemsize == 1 or (stored.dtype.kind in "iu" and stored.itemsize < 8)
        roles = {each: naming.role_of(each, name, names) for each in naming.companions(name, names)}
        if not may_be_codes:  # A number needs no scale, so only what is meant for it raises a doubt.
            roles = {each: role for each, role in roles.items() if role or naming.owner(each, names) == name}
        if self.named_scales:
            if named := files.member(self.named_scales):
                roles.pop(named.name, None)
            is_weight = naming.is_weight(name)
            return [
                x for x, role in roles.items() if role != "scales" and (role or is_weight or naming.owner(x, names))
            ]
        if unknown := [each for each, role in roles.items() if not role]:
            raise self._refusal(f"{unknown[0]} lies beside it, and it is not known how to apply that")
        if may_be_codes and member.lacks_shards:
            raise self._refusal("shards of its checkpoint are missing, and may hold its scales")
        is_in_checkpoint = member.is_safetensors and naming.is_weight(name) and ("." in name or len(names) > 1)
        if may_be_codes and is_in_checkpoint and not roles:
            raise self._refusal(f"it is a weight of codes, and there is no {naming.scale_name(name)}")
        return list(roles)

    def _with_scales(self, stored: np.ndarray, scales: dict[str, np.ndarray]) -> Quantized:
        name = self.member.name if self.member else self.name
        arrays = scales | {name: stored}
        try:
            found = checkpoints.read(
                name,
                arrays,
                arrays.__getitem__,
                metadata=self.member.metadata() if self.member else None,
                block_sizes=self.member.block_sizes() if self.member else (),
                may_be_wide=bool(self.named_scales),
            )
        except UnknownFormatError as error:
            raise ValueError(f"{self.location}: {error}; name it with {self.format_option}") from None
        except (ValueError, TypeError) as error:
            raise self._refusal(str(error)) from None
        assert found is not None
        held = common.format_name(found.codes)
        if self.named_format not in (held, self.wide_format) and found.codes.itemsize == 1:
            raise ValueError(f"{self.location} holds {held} codes with scales; leave out {self.format_option}")
        as_unpacked = f", and unpacked to {held}" * (found.codes.size > stored.size)
        if not self.named_scales or self.has_second_scale:
            used = " and ".join(each for each in scales if not each.endswith("_shape"))
            common.note(f"{self.location}: scaled by {used}{as_unpacked}")
        self._inputs.count(self.location, found.codes.shape, replaces=stored.size)
        return found

    def _refusal(self, cause: str) -> ValueError:
        option = f"--{self.name}-scales"
        advice = f"; {option} FILE names its scales, and {option} 1 says that it has none"
        return ValueError(f"{self.location}: {cause}{'' if self.named_scales else advice}")
