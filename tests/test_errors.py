import copy
import pickle

import pytest

from lesionfield.errors import COMMAND_FORMATTER, Message, MessageFormatter, Refusal
from lesionfield.model.flags import Flag

NO_OPTIONS = MessageFormatter(lambda name, value: None)


@pytest.mark.parametrize(
    ("marker", "python", "command"),
    [
        ("<box>", "box=", "--box"),
        ("<overwrite=True>", "overwrite=True", "--overwrite"),
        ("<pet_units=suv>", 'pet_units="suv"', "--pet-units suv"),
        ("<coordinates=ras>", 'coordinates="ras"', "--ras"),
    ],
)
def test_option_marker_is_rendered_in_each_interface_syntax(marker, python, command):
    refusal = Refusal("test", f"It failed. Give {marker}.")
    assert str(refusal) == f"It failed. Give {python}."
    assert refusal.format_for(COMMAND_FORMATTER) == f"It failed. Give {command}."
    assert refusal.format_for(NO_OPTIONS) == "It failed."


def test_nested_cause_uses_same_formatter():
    cause = Refusal("inner", "Give <box>.")
    assert Refusal("outer", "No. {cause}", cause=cause).format_for(COMMAND_FORMATTER) == "No. Give --box."


def test_formatter_overrides_template_by_code():
    formatter = MessageFormatter(COMMAND_FORMATTER.format_option, {"test": "Click in the {image}."})
    assert Message("test", "Outside the {image}.", image="PET").format_for(formatter) == "Click in the PET."


@pytest.mark.parametrize("name", ["Adeno lesion", "no lesion", "{neighbour} <box>. {0}"])
def test_user_text_is_not_interpreted_as_template(name):
    flag = Flag.SPLIT(neighbour=name)
    assert name in flag.format_for(NO_OPTIONS)
    assert Flag.SPLIT.is_in([flag])
    assert not Flag.NO_LESION.is_in([flag])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_code_and_parameters_survive_copying_and_pickling(clone):
    refusal = clone(Refusal("test", "{code} is outside. Give <box>.", code="A"))
    assert (refusal.code, refusal.parameters) == ("test", {"code": "A"})
    assert (str(refusal), refusal.format_for(COMMAND_FORMATTER)) == (
        "A is outside. Give box=.",
        "A is outside. Give --box.",
    )
    assert clone(Flag.SPLIT(neighbour="node")).parameters == {"neighbour": "node"}
