"""From a schedule's Python to blocks, with every call expanded in place."""

import ast
import dataclasses
import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

from bwgmma.model.tile import jobs
from bwgmma.model.tile.constants import WORD
from bwgmma.model.tile.isa import INSTRUCTIONS, OURS
from bwgmma.model.tile.jobs import Op
from bwgmma.programs.compiler.blocks import HELD, Block, Line, Operand, Pseudo, move
from bwgmma.programs.compiler.settings import CAPTURED
from bwgmma.programs.job import Job, provably

ARITHMETIC: dict[type, Op | Pseudo] = {
    ast.Add: Op.ADD,
    ast.Sub: Op.SUBTRACT,
    ast.Mult: Op.MULTIPLY,
    ast.FloorDiv: Pseudo.DIVIDE,
    ast.Mod: Pseudo.REMAINDER,
    ast.BitAnd: Op.AND,
    ast.BitOr: Op.OR,
    ast.BitXor: Op.XOR,
    ast.LShift: Op.SHIFT_LEFT,
    ast.RShift: Op.SHIFT_RIGHT,
}
# The test, whether its sides change places, and whether its outcome is the opposite.
COMPARISONS: dict[type, tuple[Op, bool, bool]] = {
    ast.Eq: (Op.IF_EQUAL, False, False),
    ast.NotEq: (Op.IF_EQUAL, False, True),
    ast.Lt: (Op.IF_LESS, False, False),
    ast.GtE: (Op.IF_LESS, False, True),
    ast.Gt: (Op.IF_LESS, True, False),
    ast.LtE: (Op.IF_LESS, True, True),
}
Outcome = tuple[Block, Block]  # Where a test goes if it holds, and if it does not.
Test = Callable[[Block, Block], None]  # It ends the present block.


def attribute(name: str) -> str:
    """The variable of a field or of state."""
    return f"self.{name}"


@functools.cache
def _tree_of(function: Any) -> ast.FunctionDef:
    [tree] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(tree, ast.FunctionDef)
    return tree


def _calls_method(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) and isinstance(each.func, ast.Attribute) for each in ast.walk(node))


def _is_rare(test: ast.expr) -> bool:
    return isinstance(test, ast.Call) and isinstance(test.func, ast.Name) and test.func.id == "rarely"


@dataclasses.dataclass
class _Call:
    function: Any
    names: dict[str, Any]  # An operand, or a row of a table.
    result: str
    outcome: Outcome | None  # If the call is a test, its `return` jumps there.
    end: Block = dataclasses.field(default_factory=Block)
    loops: list[tuple[Block, Block]] = dataclasses.field(default_factory=list)  # Where `continue` and `break` go.


class FrontEnd:
    def __init__(self, kind: type[Job]) -> None:
        self._kind, self._calls, self._numbers = kind, list[_Call](), itertools.count()
        self._attributes, self._assigned = dict[str, None](), set(kind.field_names())
        self.blocks = [Block()]
        self._expand(kind.run, {}, None)
        self._emit(Line(Op.HOLD, HELD, (attribute("next_sizes"),)))
        self._emit(Line(Op.END, None, (attribute("next_record"), attribute("next_program")), captured=(HELD,)))
        self._start_state()

    def _start_state(self) -> None:
        kind, fields = self._kind, self._kind.field_names()
        declared = {field.name for field in dataclasses.fields(kind)}
        for name in (name for name in self._attributes if name not in fields):
            if isinstance(initial := getattr(kind, name, None), int):
                self.blocks[0].lines.insert(0, move(attribute(name), initial & WORD))
            elif name not in self._assigned:
                raise ValueError(f"{kind.__name__} reads self.{name}, but never sets it")
            if len(declared) > len(fields) and name not in declared:
                raise ValueError(f"{kind.__name__} declares its state, but not self.{name}")

    def _refuse(self, node: ast.AST, why: str = "the sequencer cannot run this") -> NoReturn:
        raise ValueError(f"{self._calls[-1].function.__qualname__}: {why}: {ast.unparse(node).splitlines()[0]}")

    def _temporary(self) -> str:
        return f"%{next(self._numbers)}"

    def _emit(self, line: Line) -> None:
        self.blocks[-1].lines.append(line)

    def _compute(self, op: Op | Pseudo, a: Operand, b: Operand, into: str | None = None) -> str:
        self._emit(Line(op, into := into or self._temporary(), (a, b)))
        return into

    def _copy(self, value: Operand) -> Operand:
        return self._compute(Op.ADD, value, 0) if isinstance(value, str) else value

    def _jump(self, *targets: Block) -> None:
        """Ends the present block. Nothing leads to the one that follows it."""
        self.blocks[-1].targets = targets
        self.blocks.append(Block())

    def _place(self, block: Block) -> None:
        self.blocks[-1].targets = (block,)
        self.blocks.append(block)

    def _branch(self, op: Op, a: Operand, b: Operand, holds: Block, fails: Block) -> None:
        self._emit(Line(op, None, (a, b)))
        self._jump(holds, fails)

    def _either(self, test: Test, first: Callable[[], object], second: Callable[[], object], is_rare: bool) -> None:
        holds, fails, end = Block(is_rare=is_rare), Block(), Block()
        test(holds, fails)
        self._place(holds)
        first()
        self._jump(end)
        self._place(fails)
        second()
        self._place(end)

    def _choice(self, test: Test, first: Callable[[], Operand], second: Callable[[], Operand], is_rare: bool) -> str:
        result = self._temporary()
        self._either(
            test, lambda: self._emit(move(result, first())), lambda: self._emit(move(result, second())), is_rare
        )
        return result

    def _loop(self, test: Test, body: Callable[[], object], step: Callable[[], object], is_rare: bool) -> None:
        """The test stands at both ends, so that a turn takes one jump."""
        before, header, latch, end = Block(is_rare=is_rare), Block(is_rare=is_rare), Block(), Block()
        test(before, end)
        self._place(before)
        self._place(header)
        self._calls[-1].loops.append((latch, end))
        body()
        self._calls[-1].loops.pop()
        self._place(latch)
        step()
        test(header, end)
        self._place(end)

    def _expand(self, function: Any, arguments: dict[str, Operand], outcome: Outcome | None) -> Operand:
        tree = _tree_of(function)
        stored = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        names: dict[str, Operand] = {name: self._temporary() for name in stored}
        for name, value in arguments.items():
            if name in names:
                self._emit(move(str(names[name]), value))
            else:  # The call could change an attribute, but no other variable of its caller.
                names[name] = self._copy(value) if str(value).startswith(attribute("")) else value
        self._calls.append(call := _Call(function, names, self._temporary(), outcome))
        self._statements(tree.body)
        self._place(self._calls.pop().end)
        return call.result

    def _statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        call = self._calls[-1]
        match node:
            case ast.Assign(targets=[first, *others], value=value):
                if (result := self._value(value, target := self._target(first))) != target:
                    self._emit(move(target, result))
                for other in others:
                    self._emit(move(self._target(other), target))
            case ast.AugAssign(target=target, op=op, value=value):
                self._statement(ast.Assign([target], ast.BinOp(target, op, value)))
            case ast.If(test=test, body=body, orelse=otherwise):
                ways = (functools.partial(self._statements, each) for each in (body, otherwise))
                self._either(self._test(test), *ways, is_rare=_is_rare(test))
            case ast.While(test=test, body=body, orelse=[]):
                self._loop(self._test(test), lambda: self._statements(body), lambda: None, _is_rare(test))
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=[_, *_] as bounds), orelse=[]):
                self._count(node, bounds)
            case ast.For(
                target=ast.Name(id=name), iter=ast.Attribute(value=ast.Name(id="self"), attr=table), orelse=[]
            ):
                self._unroll(node, name, getattr(self._kind, table, None))
            case ast.Continue() | ast.Break():
                self._jump(call.loops[-1][isinstance(node, ast.Break)])
            case ast.Return(value=ast.expr() as value) if call.outcome:
                self._decide(value, *call.outcome)
            case ast.Return(value=value):
                if value:
                    self._emit(move(call.result, self._value(value)))
                self._jump(call.end)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Attribute(attr="tile"), attr=name)) as issued):
                self._issue(name, issued)
            case ast.Expr(value=ast.Call() as called):
                self._value(called)
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                self._refuse(node)

    def _count(self, node: ast.For, bounds: Sequence[ast.expr]) -> None:
        given = [self._copy(each) for each in self._values(bounds)]
        start, stop, step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
        counter = self._compute(Op.ADD, start, 0)
        counts_down = len(bounds) == 3 and isinstance(bounds[2], ast.UnaryOp)
        test = functools.partial(self._branch, Op.IF_LESS, *((stop, counter) if counts_down else (counter, stop)))

        def body() -> None:
            self._emit(move(self._target(node.target), counter))
            self._statements(node.body)

        self._loop(test, body, lambda: self._compute(Op.ADD, counter, step, counter), False)

    def _unroll(self, node: ast.For, name: str, table: object) -> None:
        """A table is a tuple of named tuples in the class, so each of its rows is known here."""
        if not isinstance(table, tuple):
            self._refuse(node)
        call, end = self._calls[-1], Block()
        for row in table:
            call.names[name] = row
            call.loops.append((latch := Block(), end))
            self._statements(node.body)
            call.loops.pop()
            self._place(latch)
        self._place(end)

    def _test(self, node: ast.expr) -> Test:
        return functools.partial(self._decide, node)

    def _decide(self, node: ast.expr, holds: Block, fails: Block) -> None:
        match node:
            case ast.Call(func=ast.Name(id="rarely" | "bool"), args=[inner]):
                self._decide(inner, holds, fails)
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                self._decide(inner, fails, holds)
            case ast.BoolOp(op=op, values=[*earlier, last]):
                for part in earlier:
                    onward = Block()
                    self._decide(part, *((holds, onward) if isinstance(op, ast.Or) else (onward, fails)))
                    self._place(onward)
                self._decide(last, holds, fails)
            case ast.Compare(left=left, ops=[ast.In() | ast.NotIn() as op], comparators=[ast.Tuple(elts=choices)]):
                value, *others = self._values([left, *choices])
                found, missing = (holds, fails) if isinstance(op, ast.In) else (fails, holds)
                for other in others:
                    self._branch(Op.IF_EQUAL, value, other, found, onward := Block())
                    self._place(onward)
                self._jump(missing)
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in COMPARISONS for op in ops):
                for op, (a, b) in zip(ops, itertools.pairwise(self._values([left, *rest])), strict=True):
                    (test, swaps, negates), onward = COMPARISONS[type(op)], Block()
                    self._branch(
                        test, *((b, a) if swaps else (a, b)), *((fails, onward) if negates else (onward, fails))
                    )
                    self._place(onward)
                self._jump(holds)
            case ast.Compare():
                self._refuse(node)
            case _ if self._callee(node):
                self._call(node, (holds, fails))
                self._jump(fails)  # It returned nothing.
            case _:
                self._branch(Op.IF_EQUAL, self._value(node), 0, fails, holds)

    def _target(self, node: ast.expr) -> str:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                self._attributes[name] = None
                self._assigned.add(name)
                return attribute(name)
            case ast.Name(id=name):
                return str(self._calls[-1].names[name])
        self._refuse(node)

    def _values(self, nodes: Sequence[ast.expr]) -> list[Operand]:
        """Each is copied if a later one could change it."""
        changes = any(map(_calls_method, nodes[1:]))
        return [self._copy(self._value(node)) if changes else self._value(node) for node in nodes]

    def _value(self, node: ast.expr, into: str | None = None) -> Operand:
        """Where the value is. `into` is written, if at all, only once nothing else is left to read."""
        match node:
            case ast.Constant(value=int(number)):
                return number & WORD
            case ast.Name(id=name) if name in self._calls[-1].names:
                return self._calls[-1].names[name]
            case _ if self._callee(node):
                return self._call(node, None)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                self._attributes[name] = None
                return attribute(name)
            case ast.Name() | ast.Attribute() if isinstance(number := self._global(node), int):
                return number & WORD
            case ast.Attribute() if hasattr(row := self._global(node), "_fields"):
                return cast(Operand, row)  # Part of a table's row, on its way to a call.
            case ast.UnaryOp(op=ast.USub() | ast.Invert() as op, operand=inner):
                return self._compute(Op.SUBTRACT, 0 if isinstance(op, ast.USub) else WORD, self._value(inner), into)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in ARITHMETIC:
                a, b = self._values([left, right])
                return self._compute(ARITHMETIC[type(op)], a, b, into)
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                ways = (functools.partial(self._value, each) for each in (body, otherwise))
                return self._choice(self._test(test), *ways, is_rare=_is_rare(test))
            case ast.BoolOp(op=op, values=[first, *others]):
                value, rest = self._value(first), ast.BoolOp(op, others) if others[1:] else others[0]
                ways = [lambda: value, lambda: self._value(rest)][:: -1 if isinstance(op, ast.Or) else 1]
                return self._choice(functools.partial(self._branch, Op.IF_EQUAL, value, 0), *ways, is_rare=False)
            case ast.Compare() | ast.UnaryOp(op=ast.Not()) | ast.Call(func=ast.Name(id="bool"), args=[_]):
                return self._choice(self._test(node), lambda: 1, lambda: 0, False)
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, name]) if isinstance(self._global(name), str):
                return self._value(ast.Attribute(owner, str(self._global(name))))
            case ast.Call(func=ast.Name(id="int"), args=[inner]):
                return self._value(inner, into)
            case ast.Call(func=ast.Name(id="provably"), args=[test]):
                return self._compute(Pseudo.PROVE, self._choice(self._test(test), lambda: 1, lambda: 0, False), 0)
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, _, *_] as arguments, keywords=[]):
                return functools.reduce(functools.partial(self._extreme, name), self._values(arguments))
        self._refuse(node)

    def _global(self, node: ast.expr) -> object:
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value), node.attr, None)
        if not isinstance(node, ast.Name):
            return None
        call = self._calls[-1]
        return row if isinstance(row := call.names.get(node.id), tuple) else call.function.__globals__.get(node.id)

    def _extreme(self, name: str, first: Operand, second: Operand) -> Operand:
        """Quickest where the result is the second."""
        test = functools.partial(self._branch, Op.IF_LESS, *((first, second) if name == "min" else (second, first)))
        return self._choice(test, lambda: first, lambda: second, True)

    def _callee(self, node: ast.expr) -> Any:
        """The function to expand for a call or for a property, or None."""
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                found = getattr(getattr(self._kind, name, None), "fget", None)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                found = getattr(self._kind, name, None)
            case ast.Call(func=function):
                found = self._global(function)
            case _:
                return None
        return found if inspect.isfunction(found) and found is not provably else None

    def _call(self, node: ast.expr, outcome: Outcome | None) -> Operand:
        function = self._callee(node)
        if any(function is each.function for each in self._calls):
            self._refuse(node)
        given, named = (node.args, node.keywords) if isinstance(node, ast.Call) else ([], [])
        signature, values = inspect.signature(function), self._values([*given, *(each.value for each in named)])
        by_name = {each.arg or "": value for each, value in zip(named, values[len(given) :], strict=True)}
        try:
            bound = signature.bind(*[0] * ("self" in signature.parameters), *values[: len(given)], **by_name)
        except TypeError as error:
            self._refuse(node, str(error))
        bound.apply_defaults()
        arguments = {
            name: x & WORD if isinstance(x, int) else x for name, x in bound.arguments.items() if name != "self"
        }
        if not all(isinstance(value, int | str) or hasattr(value, "_fields") for value in arguments.values()):
            self._refuse(node)
        return self._expand(function, arguments, outcome)

    def _issue(self, name: str, node: ast.Call) -> None:
        instruction = INSTRUCTIONS.get(name)
        if not (instruction and instruction.funct3 == OURS and instruction.may_be_in_job):
            self._refuse(node, "a job has no such instruction")
        if len(node.args) != sum(map(bool, (instruction.rs1, instruction.rs2, instruction.rd))):
            self._refuse(node, "it takes another number of operands")
        operands, captured = self._values(node.args), CAPTURED.get(name, ())
        if instruction.rd:
            self._emit(Line(Op.HOLD, HELD, (operands.pop(),)))
            captured = (*captured, HELD)
        setting = None if name in CAPTURED else name.removeprefix("set_")

        def issue(**flags: int) -> None:
            funct7 = instruction.with_flags(flags) >> jobs.PLACE.stop
            self._emit(Line(Op.ISSUE, setting, tuple(operands), funct7, captured))

        match node.keywords:  # No instruction of a job has more than one flag.
            case []:
                issue()
            case [ast.keyword(arg=str(flag), value=value)] if not _calls_method(value):
                self._either(self._test(value), lambda: issue(**{flag: 1}), issue, False)
            case _:
                self._refuse(node)
