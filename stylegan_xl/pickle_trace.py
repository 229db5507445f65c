"""Reading a pickle as plain data.

A pickle is a program that imports and calls whatever it names. Here it is only traced: every name and call
becomes a `Placeholder` record, and no unpickler ever sees the file.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_OPCODES = 5_000_000
MAX_NAME_LENGTH = 300

_DICTIONARIES = {"collections.OrderedDict", "dnnlib.util.EasyDict"}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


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
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count == max_opcodes:
                raise Malformed(f"its pickle has more than the limit of {max_opcodes:,} instructions")
            machine.run(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise Malformed("it is cut short or damaged") from error


@dataclass
class _Machine:
    stack: list[Any] = field(default_factory=list)
    below_marks: list[list[Any]] = field(default_factory=list)
    memo: dict[int, Any] = field(default_factory=dict)

    def run(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
        elif opcode in _CONSTANTS:
            self.stack.append(_CONSTANTS[opcode])
        elif opcode in _BUILDERS:
            count, build = _BUILDERS[opcode]
            built = build(*self._take(count))  # this may change the stack
            self.stack.append(built)
        elif opcode in _MUTATORS:
            count, mutate = _MUTATORS[opcode]
            items = self._take(count)
            mutate(self.stack[-1], items)
        else:
            self._keep_books(opcode, argument)

    def _keep_books(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                self.stack.append(self.memo[argument])
            case "GLOBAL":
                self.stack.append(_named(*argument.split(" ")))
            case "MARK":
                self.below_marks.append(self.stack)
                self.stack = []
            case "POP":
                self._take(1)
            case "POP_MARK":
                self._take(None)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise Malformed(f"its pickle uses the instruction {opcode}, which checkpoints do not")

    def _take(self, count: int | None) -> list[Any]:
        """Remove `count` items from the stack, or all since the last mark."""
        if count is None:
            items, self.stack = self.stack, self.below_marks.pop()
            return items
        return [self.stack.pop() for _ in range(count)][::-1]


def _named(*parts: Any) -> Placeholder:
    fits = all(isinstance(part, str) and len(part) <= MAX_NAME_LENGTH for part in parts)
    return Placeholder(".".join(parts) if fits else "?")


def _called(callee: Any, arguments: Any, keywords: Any = None) -> Any:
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


def _append(target: Any, items: list[Any]) -> None:
    if isinstance(target, list):
        target.extend(items)


def _set_items(target: Any, items: list[Any]) -> None:
    if isinstance(target, dict):
        pairs = zip(items[::2], items[1::2], strict=True)
        target.update((key, value) for key, value in pairs if isinstance(key, str))


def _set_state(target: Any, items: list[Any]) -> None:
    if isinstance(target, Placeholder):
        target.state = items[0]


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


# Each opcode with the number of items that it takes from the stack; None is all since the last mark.
_BUILDERS: dict[str, tuple[int | None, Callable[..., Any]]] = {
    "EMPTY_DICT": (0, dict),
    "EMPTY_LIST": (0, list),
    "EMPTY_SET": (0, list),
    "TUPLE1": (1, _tuple),
    "TUPLE2": (2, _tuple),
    "TUPLE3": (3, _tuple),
    "TUPLE": (None, _tuple),
    "FROZENSET": (None, _tuple),
    "BINPERSID": (1, lambda identifier: identifier),
    "STACK_GLOBAL": (2, _named),
    "REDUCE": (2, _called),
    "NEWOBJ": (2, _called),
    "NEWOBJ_EX": (3, _called),
}
_MUTATORS: dict[str, tuple[int | None, Callable[[Any, list[Any]], None]]] = {
    "APPEND": (1, _append),
    "APPENDS": (None, _append),
    "ADDITEMS": (None, _append),
    "SETITEM": (2, _set_items),
    "SETITEMS": (None, _set_items),
    "BUILD": (1, _set_state),
}
