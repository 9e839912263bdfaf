"""The two buses, as their managers see them."""

from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from bwgmma.model.tile.registers import REGISTERS
from bwgmma.rtl.tile.memory.banks import FRAGMENT_BITS

OKAY, SLVERR = 0, 2
INCREMENTING = 1
ATTRIBUTES = data.StructLayout(dict(REGISTERS["axi_attributes"].fields))


def _channel(prefix: str, fields: dict[str, int], *, outward: bool) -> dict[str, wiring.Member]:
    forward, back = (Out, In) if outward else (In, Out)
    return {prefix + name: forward(bits) for name, bits in (fields | {"valid": 1}).items()} | {
        f"{prefix}ready": back(1)
    }


_ADDRESS = {"id": 1, "addr": 32, "len": 8, "size": 3, "burst": 2, "lock": 1, "cache": 4, "prot": 3}
AXI_READ = _channel("ar", _ADDRESS, outward=True) | _channel(
    "r", {"id": 1, "data": FRAGMENT_BITS, "resp": 2, "last": 1}, outward=False
)
AXI_WRITE = {
    **_channel("aw", _ADDRESS, outward=True),
    **_channel("w", {"data": FRAGMENT_BITS, "strb": FRAGMENT_BITS // 8, "last": 1}, outward=True),
    **_channel("b", {"id": 1, "resp": 2}, outward=False),
}
AXI_LITE = {
    **_channel("aw", {"addr": 32, "prot": 3}, outward=True),
    **_channel("w", {"data": 32, "strb": 4}, outward=True),
    **_channel("b", {"resp": 2}, outward=False),
    **_channel("ar", {"addr": 32, "prot": 3}, outward=True),
    **_channel("r", {"data": 32, "resp": 2}, outward=False),
}
