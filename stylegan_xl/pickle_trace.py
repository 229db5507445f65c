"""Reading a pickle as plain data.

A pickle is a program that imports and calls whatever it names. Here it is only traced: every name and call
becomes a `Placeholder` record, and no unpickler ever sees the file.
"""

import pickletools
from dataclasses import dataclass
from typing import Any

MAX_OPCODES = 5_000_000
MAX_NAME_LENGTH = 300

_DICTIONARIES = {"collections.OrderedDict", "dnnlib.util.EasyDict"}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


class Malformed(Exception):
    """What is wrong with a file, as a phrase."""


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """The global called `name`, or what calling it with `arguments` and then setting `state` would give."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None


def trace(stream: Any, max_opcodes: int = MAX_OPCODES) -> Any:
    """Read one pickle of protocol 2 to 5 from a binary stream.

    Sets become lists, and dictionaries keep only their string keys, so nothing nested is ever hashed. Nothing
    here recurses, and so neither deep nesting nor cycles matter.
    """
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count == max_opcodes:
                raise Malformed(f"its pickle has more than the limit of {max_opcodes:,} instructions")
            takes, marked = opcode.stack_before, []
            if pickletools.markobject in takes:
                takes, marked, stack = takes[: takes.index(pickletools.markobject)], stack, below_marks.pop()
            operands = [stack.pop() for _ in takes][::-1] + marked
            match opcode.name:
                case "MARK":
                    below_marks.append(stack)
                    stack = []
                case "MEMOIZE":
                    memo[len(memo)] = operands[0]
                    stack += operands
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case name if name not in ("POP", "POP_MARK", "PROTO", "FRAME", "STOP"):
                    stack.append(_value(name, argument, operands))
        return operands[0]  # that of STOP
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise Malformed("it is cut short or damaged") from error


def _value(opcode: str, argument: Any, operands: list[Any]) -> Any:
    """What an instruction leaves on the stack, in place of its operands."""
    if opcode in _LITERALS:
        return argument
    if opcode in _CONSTANTS:
        return _CONSTANTS[opcode]
    match opcode, operands:
        case "EMPTY_DICT", _:
            return {}
        case "EMPTY_LIST" | "EMPTY_SET", _:
            return []
        case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE" | "FROZENSET", _:
            return tuple(operands)
        case "GLOBAL" | "STACK_GLOBAL", _:
            return _named(*operands or argument.split(" "))
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [callee, arguments, *_]:
            return _called(callee, arguments)
        case "APPEND" | "APPENDS" | "ADDITEMS", [list(target), *items]:
            target.extend(items)
        case "SETITEM" | "SETITEMS", [dict(table), *items]:
            pairs = zip(items[::2], items[1::2], strict=True)
            table.update((key, value) for key, value in pairs if isinstance(key, str))
        case "BUILD", [Placeholder() as built, state]:
            built.state = state
        case "APPEND" | "APPENDS" | "ADDITEMS" | "SETITEM" | "SETITEMS" | "BUILD" | "BINPERSID", _:
            pass  # a persistent id stands for itself, and other objects ignore what they are given
        case _:
            raise Malformed(f"its pickle uses the instruction {opcode}, which checkpoints do not")
    return operands[0]


def _named(*parts: Any) -> Placeholder:
    fits = all(isinstance(part, str) and len(part) <= MAX_NAME_LENGTH for part in parts)
    return Placeholder(".".join(parts) if fits else "?")


def _called(callee: Any, arguments: Any) -> Any:
    if not isinstance(callee, Placeholder) or not isinstance(arguments, tuple):
        raise TypeError("not a call")
    match callee.name, arguments:
        case "dill._dill._import_module", (module, *_):
            return _named(module)
        case "dill._dill._get_attr" | "builtins.getattr", (Placeholder(name=owner), attribute):
            return _named(owner, attribute)
        case "dill._dill._create_array", (Placeholder(name=function), tuple(given), state, *_):
            return Placeholder(function, given, state)
    return {} if callee.name in _DICTIONARIES else Placeholder(callee.name, arguments)
