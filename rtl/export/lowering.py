"""Amaranth's netlist as RTLIL, in the forms that linters and synthesis tools look for.

This reaches into Amaranth's back end, whose version is pinned. It runs as a program of its own, which `circuits.py`
starts, and so imports nothing of ours.
"""

import gc
import io
import operator
import pickle
import sys
from typing import Any

from amaranth.back import rtlil  # pyright: ignore[reportAttributeAccessIssue]
from amaranth.hdl import Const, _ast, _ir, _nir  # pyright: ignore[reportAttributeAccessIssue]

ORDERS = {"u<": operator.lt, "u<=": operator.le, "u>": operator.gt, "u>=": operator.ge}
LATCH = "$dlatch"
NAMELESS = "nameless"  # Every module's name here, so that equal circuits give equal text.


def rtlil_of(circuit: bytes) -> str:
    fragment, ports = _Thawer(io.BytesIO(circuit)).load()
    netlist: Any = _ir.build_netlist(fragment, ports=ports, name=NAMELESS)  # pyright: ignore[reportAttributeAccessIssue]
    [module], design = netlist.modules, rtlil.Design(emit_src=False)
    _Emitter(design.module(NAMELESS), netlist, module).emit()
    return str(design)


class _Thawer(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in {"amaranth", *sys.stdlib_module_names}:
            raise TypeError(f"the circuit holds {module}.{name}, whose changes the cache would not see")
        return super().find_class(module, name)


class _Emitter(rtlil.ModuleEmitter):
    def __init__(self, builder: Any, netlist: Any, module: Any) -> None:
        super().__init__(builder, netlist, module, _ast.SignalDict(), None)
        self._shortens = False
        self._named = {net.cell for value in netlist.signals.values() for net in value if net.is_cell}
        flops = [index for index in module.cells if isinstance(netlist.cells[index], _nir.FlipFlop)]
        self._controls = {index: self._take_controls(index) for index in flops}

    def _take_controls(self, index: int) -> tuple[Any, tuple[Any, int] | None]:
        """Moves a register's enable and its reset, with that one's value, out of the logic before it."""
        flop = self.netlist.cells[index]
        if not len(flop.data) or not flop.data[0].is_cell:
            return None, None
        logic = self.netlist.cells[flop.data[0].cell]
        is_chosen = bool(isinstance(logic, _nir.AssignmentList))  # Its stub has no fields, so it must not narrow.
        if not is_chosen or flop.data != _outputs(flop.data[0].cell, len(logic.default)):
            return None, None
        if flop.data[0].cell in self._named:  # It is a wire's logic, which others may read.
            return None, None
        steps, enable, reset = list(logic.assignments), None, None
        ends_in_constant = steps and len(steps[-1].value) == len(flop.data) and steps[-1].value.is_const
        if ends_in_constant and (condition := self._lone_condition(steps[-1].cond)) is not None:
            reset = condition, _bounds(steps.pop().value)[0]
        if steps and logic.default == _outputs(index, len(flop.data)):
            marks = [_nir.Assignment(cond=x.cond, start=0, value=_nir.Value.ones(1), src_loc=x.src_loc) for x in steps]
            enable = self._lone_condition(steps[0].cond) if len(steps) == 1 else None
            if enable is None and not any(step.cond.is_const for step in steps):
                cell = _nir.AssignmentList(0, default=_nir.Value.zeros(1), assignments=marks, src_loc=logic.src_loc)
                enable = _nir.Net.from_cell(self.netlist.add_cell(cell), 0)
            if enable is not None and all(len(step.value) == len(flop.data) for step in steps):
                logic.default = steps.pop(0).value
        logic.assignments = tuple(steps)
        if not steps:
            self.module.cells.remove(flop.data[0].cell)
            flop.data = logic.default
        return None if enable == _nir.Net.from_const(1) else enable, reset

    def _lone_condition(self, net: Any) -> Any:
        """The bit of an outermost `If`, when that is all there is to this condition."""
        if net.is_const or net.bit:
            return None
        choice = self.netlist.cells[net.cell]
        if not choice.en.is_const or choice.inputs[0].is_const:
            return None
        test = self.netlist.cells[choice.inputs[0].cell]
        return test.value[0] if test.patterns == ("1",) else None

    def emit_flip_flop(self, cell_idx: int, cell: Any) -> None:
        enable, reset = self._controls[cell_idx]
        ports = {"CLK": self.sigspec(cell.clk), "D": self.sigspec(cell.data), "Q": self.cell_wires[cell_idx].name}
        parameters: dict[str, Any] = {"WIDTH": len(cell.data), "CLK_POLARITY": True}
        if enable is not None:
            ports["EN"], parameters["EN_POLARITY"] = self.sigspec(enable), True
        if reset is not None:
            ports["SRST"] = self.sigspec(reset[0])
            parameters |= {"SRST_POLARITY": True, "SRST_VALUE": Const(reset[1], len(cell.data))}
        assert cell.clk_edge == "pos" and cell.arst.is_const
        self.builder.cell(
            f"${'s' * (reset is not None)}dff{'e' * (enable is not None)}", None, ports=ports, parameters=parameters
        )

    def emit_operator(self, cell_idx: int, cell: Any) -> None:
        if compare := ORDERS.get(cell.operator):
            (least_x, most_x), (least_y, most_y) = map(_bounds, cell.inputs)
            if (outcome := compare(least_x, most_y)) == compare(most_x, least_y):
                self.builder.connect(self.cell_wires[cell_idx].name, f"1'{outcome:d}")
                return
        self._shortens = cell.operator == "*"  # Synthesis must see how narrow a signed factor is.
        super().emit_operator(cell_idx, cell)

    def shorten_operand(self, value: Any, *, signed: bool) -> Any:
        """Operands keep the operator's width, so that Verilog extends nothing by itself."""
        return super().shorten_operand(value, signed=signed) if self._shortens else _nir.Value(value)

    def emit_instance(self, cell_idx: int, cell: Any) -> None:
        if cell.type != LATCH:
            super().emit_instance(cell_idx, cell)
            return
        ports = {name: self.sigspec(nets) for name, nets in cell.ports_i.items()}
        self.builder.cell(
            LATCH, None, ports=ports | {"Q": self.instance_wires[cell_idx, "Q"].name}, parameters=cell.parameters
        )


def _outputs(cell: int, width: int) -> Any:
    return _nir.Value(_nir.Net.from_cell(cell, bit) for bit in range(width))


def _bounds(value: Any) -> tuple[int, int]:
    """The least and the most that these bits can be, unsigned."""
    least = sum(net.const << n for n, net in enumerate(value) if net.is_const)
    return least, least + sum(1 << n for n, net in enumerate(value) if not net.is_const)


def main() -> str | None:
    """From a list of frozen circuits on standard input to a list of texts on standard output."""
    gc.set_threshold(1_000_000)  # By default, a third of the time goes to looking for garbage among live nets.
    try:
        pickle.dump([rtlil_of(circuit) for circuit in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    sys.exit(main())
