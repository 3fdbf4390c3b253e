from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from sampan.validation import validate


class Layer(BaseModel, extra="forbid"):
    kind: Literal["dense", "norm"]
    sizes: list[Annotated[int, Field(gt=0)]] = []


def test_text_is_converted():
    assert validate(list[Layer], [{"kind": "norm", "sizes": ["3"]}])[0].sizes == [3]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({}, "layers[0].kind is missing"),
        (3, "layers[0] must be a table, not 3"),
        ({"kind": "x"}, "layers[0].kind must be one of 'dense' or 'norm', not 'x'"),
        ({"kind": "norm", "sizes": [1, 0]}, "layers[0].sizes[1] must be above 0, not 0"),
        ({"kind": "norm", "sizes": [2.5]}, "layers[0].sizes[0] must be a whole number, not 2.5"),
        ({"kind": "norm", "\x1b[2J": 1}, r"'layers[0].\x1b[2J' is unknown"),
    ],
)
def test_a_fault_is_told_in_one_line_with_its_place(layer, message):
    with pytest.raises(ValueError, match="layers") as refusal:
        validate(list[Layer], [layer], "layers")
    assert str(refusal.value) == message
