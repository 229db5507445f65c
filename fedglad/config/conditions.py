"""What a setting may need in order to apply, and what a default may depend on."""

from fedglad.config.base import Condition, flag_name, is_on
from fedglad.config.names import METHODS, OBJECTIVES, SPACES
from fedglad.core.trust import names_code


def given(name: str) -> Condition:
    return Condition(flag_name(name), lambda values: is_on(values.get(name)))


def absent(name: str) -> Condition:
    return Condition(f"a run without {flag_name(name)}", lambda values: not is_on(values.get(name)))


def chosen(name: str, *choices: str) -> Condition:
    text = f"{flag_name(name)} {' or '.join(filter(None, [', '.join(choices[:-1]), choices[-1]]))}"
    return Condition(text, lambda values: str(values[name]).strip().lower() in choices)


def read_by(name: str, *parts: str) -> Condition:
    """For a setting of some built-in parts. A plug-in may derive from one of them."""
    builtin = chosen(name, *parts)
    return Condition(builtin.text, lambda values: builtin.holds(values) or names_code(values[name]))


PRIVATE = given("epsilon")

# These ask the method, objective or space itself, which imports PyTorch. So no default depends on them.
DISTILS = Condition(
    "a method that makes images, such as fedglad", lambda values: METHODS.load(values["method"]).distils
)
TRAINS = Condition(
    "a method whose clients train, such as fedglad",
    lambda values: METHODS.load(values["method"]).trains_locally,
)
ONE_SET = Condition(
    "one set that the server fits, as with --objective ridge",
    lambda values: OBJECTIVES.load(values["objective"]).federated,
)
CLIENT_SETS = Condition(
    "a set from each client, as with --objective clusters", lambda values: not ONE_SET.holds(values)
)
GENERATOR = Condition(
    "a generator, as with --space wp", lambda values: SPACES.load(values["space"]).uses_generator
)
SEARCHED_START = Condition(
    "a space whose start is searched for, such as --space wp",
    lambda values: SPACES.load(values["space"]).searches_start,
)
LEARNS_GENERATOR = Condition("--learn-g", lambda values: values["learn_g"] or values["learn_g_after"])
