"""A schedule in plain Python, as a program for the sequencer.

Every value is a word, and every variable a register. There are assignments, `if`, `while`, `break`, `return`, the
operators `+ - * & | ^ << >>`, comparisons, `and`, `or`, `not`, `min` and `max`. Calls are expanded in place. Names of
the module must be whole numbers or functions. `>>` brings in zeros, and a comparison holds only for values less
than 2^31 apart. `*` is quickest with its small factor on the right, and `min` and `max` with their usual result there.
"""

import ast
import functools
import inspect
import operator
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from bwgmma.model.tile import jobs
from bwgmma.model.tile.isa import INSTRUCTIONS, OURS
from bwgmma.model.tile.jobs import Op
from bwgmma.programs.compiler.assembly import Assembly, Label, Operand, Register
from bwgmma.programs.job import Job

ARITHMETIC: dict[type, tuple[Op, Callable[[int, int], int]]] = {
    ast.Add: (Op.ADD, operator.add),
    ast.Sub: (Op.SUBTRACT, operator.sub),
    ast.Mult: (Op.MULTIPLY, operator.mul),
    ast.BitAnd: (Op.AND, operator.and_),
    ast.BitOr: (Op.OR, operator.or_),
    ast.BitXor: (Op.XOR, operator.xor),
    ast.LShift: (Op.SHIFT_LEFT, operator.lshift),
    ast.RShift: (Op.SHIFT_RIGHT, lambda a, b: a % 2**32 >> b),
}
# The jump if a comparison holds, the jump if it does not, and whether its sides change places.
COMPARISONS: dict[type, tuple[Op, Op, bool]] = {
    ast.Eq: (Op.IF_EQUAL, Op.IF_UNEQUAL, False),
    ast.NotEq: (Op.IF_UNEQUAL, Op.IF_EQUAL, False),
    ast.Lt: (Op.IF_LESS, Op.IF_NOT_LESS, False),
    ast.GtE: (Op.IF_NOT_LESS, Op.IF_LESS, False),
    ast.Gt: (Op.IF_LESS, Op.IF_NOT_LESS, True),
    ast.LtE: (Op.IF_NOT_LESS, Op.IF_LESS, True),
}


@dataclass(frozen=True)
class Program:
    words: tuple[int, ...]
    fields: tuple[str, ...]

    @property
    def sizes(self) -> int:
        return jobs.job_sizes(len(self.fields), len(self.words))

    def record(self, job: Job) -> list[int]:
        return [getattr(job, name) % 2**32 for name in self.fields]


def program_of(kind: type[Job], known: Mapping[str, int] | None = None, nonzero: Collection[str] = ()) -> Program:
    return _compiled(kind, tuple(sorted((known or {}).items())))


@functools.cache
def _compiled(kind: type[Job], known: tuple[tuple[str, int], ...]) -> Program:
    """For now every field stays in the record."""
    return Program(_Compiler(kind).program(), tuple(kind.field_names()))


@functools.cache
def _tree_of(function: Any) -> ast.FunctionDef:
    [tree] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(tree, ast.FunctionDef)
    return tree


@dataclass
class _Call:
    function: Any
    names: dict[str, Operand]
    result: Register | None
    end: Label = field(default_factory=Label)
    loop_ends: list[Label] = field(default_factory=list)


class _Compiler:
    def __init__(self, kind: type[Job]) -> None:
        self._kind, self._code, self._calls = kind, Assembly(len(kind.field_names())), list[_Call]()
        self._attributes = {name: self._code.lasting_register() for name in kind.field_names()}
        self._zero, self._assigned = self._code.lasting_register(), set(self._attributes.values())

    def program(self) -> tuple[int, ...]:
        self._code.move(self._zero, 0)
        self._expand(self._kind.run, [], None)
        self._code.emit(Op.HOLD, a=self._attributes["next_sizes"])
        self._code.emit(Op.END, a=self._attributes["next_record"], b=self._attributes["next_program"])
        if unset := [name for name, register in self._attributes.items() if register not in self._assigned]:
            raise ValueError(f"{self._kind.__name__} reads self.{unset[0]}, but never sets it")
        return self._code.words()

    def _refuse(self, node: ast.AST, why: str = "the sequencer cannot run this") -> NoReturn:
        raise ValueError(f"{self._calls[-1].function.__qualname__}: {why}: {ast.unparse(node).splitlines()[0]}")

    def _expand(self, function: Any, arguments: Sequence[Operand], result: Register | None) -> None:
        tree = _tree_of(function)
        parameters = [each.arg for each in tree.args.args if each.arg != "self"]
        stored = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        is_method = len(parameters) < len(tree.args.args)
        with self._code.scope():
            names: dict[str, Operand] = {name: self._code.temporary() for name in dict.fromkeys(stored)}
            for name, value in zip(parameters, arguments, strict=True):
                # A parameter stands for its argument, unless either could change during the call.
                if name in names or (is_method and value in self._attributes.values()):
                    self._code.move(self._in_register(names.setdefault(name, self._code.temporary())), value)
                else:
                    names[name] = value
            self._calls.append(_Call(function, names, result))
            self._block(tree.body[bool(ast.get_docstring(tree)) :])
            self._code.place(self._calls.pop().end)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with self._code.scope():
                self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        code, call = self._code, self._calls[-1]
        match node:
            case ast.Assign(targets=[first, *others], value=value):
                code.move(target := self._variable(first), self._value(value, target))
                for other in others:
                    code.move(self._variable(other), target)
                self._assigned.update(map(self._variable, node.targets))
            case ast.AugAssign(target=target, op=op, value=value):
                self._statement(ast.Assign([target], ast.BinOp(target, op, value)))
            case ast.If(test=ast.Call(func=ast.Name(id="rarely"), args=[test]), body=body, orelse=otherwise):
                end = Label()
                self._aside(test, body, end)
                self._block(otherwise)
                code.place(end)
            case ast.While(test=ast.Call(func=ast.Name(id="rarely"), args=[test]), body=body, orelse=[]):
                code.place(top := Label())
                call.loop_ends.append(Label())
                self._aside(test, body, top)
                code.place(call.loop_ends.pop())
            case ast.If(test=test, body=body, orelse=otherwise):
                self._either(test, lambda: self._block(body), lambda: self._block(otherwise))
            case ast.While(test=test, body=body, orelse=[]):
                top, end = Label(), Label()  # The test stands at both ends, so that a turn takes one jump.
                self._jump(test, end, when=False)
                code.place(top)
                call.loop_ends.append(end)
                self._block(body)
                self._jump(test, top, when=True)
                code.place(call.loop_ends.pop())
            case ast.Break():
                code.emit(Op.JUMP, target=call.loop_ends[-1])
            case ast.Return(value=value):
                if value and call.result:
                    code.move(call.result, self._value(value, call.result))
                code.emit(Op.JUMP, target=call.end)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Attribute(attr="tile"), attr=name)) as issued):
                self._issue(name, issued)
            case ast.Expr(value=ast.Call() as called):
                self._call(called, None)
            case _:
                self._refuse(node)

    def _aside(self, test: ast.expr, body: Sequence[ast.stmt], back: Label) -> None:
        self._jump(test, start := Label(), when=True)
        with self._code.aside():
            self._code.place(start)
            self._block(body)
            self._code.emit(Op.JUMP, target=back)

    def _either(self, test: ast.expr, first: Callable[[], None], second: Callable[[], None]) -> None:
        other, end = Label(), Label()
        self._jump(test, other, when=False)
        first()
        self._code.emit(Op.JUMP, target=end)
        self._code.place(other)
        second()
        self._code.place(end)

    def _jump(self, test: ast.expr, target: Label, *, when: bool) -> None:
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                self._jump(inner, target, when=not when)
            case ast.BoolOp(op=op, values=[*earlier, last]):
                decides, past = isinstance(op, ast.Or), Label()
                for part in earlier:
                    self._jump(part, target if decides == when else past, when=decides)
                self._jump(last, target, when=when)
                self._code.place(past)
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in COMPARISONS:
                holds, fails, swaps = COMPARISONS[type(op)]
                a, b = (self._in_register(self._value(side)) for side in ((right, left) if swaps else (left, right)))
                self._code.emit(holds if when else fails, a=a, b=b, target=target)
            case _:
                if isinstance(value := self._value(test), Register):
                    self._code.emit(Op.IF_UNEQUAL if when else Op.IF_EQUAL, a=value, b=self._zero, target=target)
                elif bool(value) == when:
                    self._code.emit(Op.JUMP, target=target)

    def _variable(self, node: ast.expr) -> Register:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                if name not in self._attributes:
                    self._attributes[name] = self._code.lasting_register()
                return self._attributes[name]
            case ast.Name(id=name) if isinstance(found := self._calls[-1].names.get(name), Register):
                return found
        self._refuse(node)

    def _value(self, node: ast.expr, into: Register | None = None) -> Operand:
        """Where the value is. `into` is written, if at all, only once nothing else is left to read."""
        code, call = self._code, self._calls[-1]
        match node:
            case ast.Constant(value=int(number)):
                return int(number)
            case ast.Name(id=name) if name in call.names:
                return call.names[name]
            case ast.Name(id=name) if isinstance(number := call.function.__globals__.get(name), int):
                return int(number)
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                return self._value(ast.BinOp(ast.Constant(0), ast.Sub(), inner), into)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in ARITHMETIC:
                (kind, function), a, b = ARITHMETIC[type(op)], self._value(left), self._value(right)
                if isinstance(a, int) and isinstance(b, int):
                    return function(a, b)
                return code.compute(kind, into or code.temporary(), self._in_register(a), b)
            case ast.IfExp(test=test, body=first, orelse=second):
                result = into or code.temporary()
                self._either(
                    test,
                    lambda: code.move(result, self._value(first, result)),
                    lambda: code.move(result, self._value(second, result)),
                )
                return result
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
                return self._extreme(name, self._value(left), self._in_register(self._value(right)), into)
            case ast.Call():
                self._call(node, result := into or code.temporary())
                return result
        return self._variable(node)

    def _extreme(self, name: str, first: Operand, second: Register, into: Register | None) -> Register:
        """Quickest where the result is the second."""
        code, first, done, other = self._code, self._in_register(first), Label(), Label()
        result = into or code.temporary()
        code.emit(Op.IF_LESS, a=first if name == "min" else second, b=second if name == "min" else first, target=other)
        code.move(result, second)
        code.place(done)
        with code.aside():
            code.place(other)
            code.move(result, first)
            code.emit(Op.JUMP, target=done)
        return result

    def _call(self, node: ast.Call, result: Register | None) -> None:
        match node.func:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                function = getattr(self._kind, name, None)
            case ast.Name(id=name):
                function = self._calls[-1].function.__globals__.get(name)
            case _:
                function = None
        if not inspect.isfunction(function) or node.keywords or any(function is each.function for each in self._calls):
            self._refuse(node)
        self._expand(function, [self._value(each) for each in node.args], result)

    def _issue(self, name: str, node: ast.Call) -> None:
        instruction = INSTRUCTIONS.get(name)
        if not (instruction and instruction.funct3 == OURS and instruction.may_be_in_job):
            self._refuse(node, "a job has no such instruction")
        if len(node.args) != sum(map(bool, (instruction.rs1, instruction.rs2, instruction.rd))):
            self._refuse(node, "it takes another number of operands")
        flags = {each.arg or "": ast.literal_eval(each.value) for each in node.keywords}
        a, b, held = [*(self._in_register(self._value(each)) for each in node.args), self._zero, self._zero][:3]
        if instruction.rd:
            self._code.emit(Op.HOLD, a=held)
        self._code.emit(Op.ISSUE, d=instruction.with_flags(flags) >> jobs.PLACE.stop, a=a, b=b)

    def _in_register(self, value: Operand) -> Register:
        return self._zero if value == 0 else self._code.in_register(value)
