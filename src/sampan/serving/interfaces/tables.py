"""The tasks that read rows of a table."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema

from sampan.serving import limits
from sampan.serving.interfaces.base import (
    Control,
    Figure,
    Interface,
    Labelled,
    Number,
    Strict,
    TopK,
    list_of,
    list_or,
    record,
    values_of,
)
from sampan.tasks.recommend import Recommender
from sampan.tasks.recommend.reading import as_id
from sampan.tasks.series import SeriesModel
from sampan.tasks.series.columns import features_of
from sampan.tasks.series.scoring import forecast_names


def _id(value: Any) -> str:
    if type(value) not in (str, int):
        raise ValueError("an id must be a string or a whole number")
    return as_id(value)


Id = Annotated[Any, AfterValidator(_id), WithJsonSchema({"type": ["string", "integer"]})]


class Pair(Strict):
    user: Id
    item: Id = Field(None, description="The item to rate. Leave it out with top_k")


class Rating(BaseModel):
    rating: Figure


class Ranking(BaseModel):
    items: list[str]
    ratings: list[Figure]


class Recommending(Interface[Recommender]):
    max_bytes = limits.MAX_TEXT_BODY_BYTES
    input_type = Pair
    output_type = Rating | Ranking
    packing = "object"

    def __init__(self, model: Recommender) -> None:
        super().__init__(model)
        self.options = {"top_k": (TopK | None, None)}
        self.form = [Control(name, "word", x) for name, x in self.example.items()]

    def sample(self, length: int) -> dict[str, str]:
        """The page shows this to every client, so it names none of the real users."""
        return {"user": "someone", "item": self.model.items.tokens[-1]}

    def check(self, inputs: list[Any], **options: Any) -> list[Any]:
        for number, pair in enumerate(inputs):
            if (pair.item is None) == (options["top_k"] is None):
                raise ValueError(
                    f"inputs[{number}]: give either an item, for its rating, "
                    "or top_k, for the user's best items"
                )
        return list(map(dict, inputs))

    def warm_up(self) -> None:
        super().warm_up()
        self.rehearse({"inputs": [{"user": self.example["user"]}], "top_k": 1})


class Forecasting(Interface[SeriesModel]):
    """An input is the latest rows of one series, by column, and its answer follows the last."""

    packing = "object"

    def __init__(self, model: SeriesModel) -> None:
        super().__init__(model)
        settings = model.settings
        self._columns = features_of(settings)
        about = Field(description="Oldest first, with null for a missing value")
        column: Any = Annotated[list_of(Number | None, least=1), about]
        rows = record("Rows", dict.fromkeys(self._columns, column))
        self.input_type = list_or(rows, column) if len(self._columns) == 1 else rows
        forecasts = dict.fromkeys(forecast_names(settings.label, settings.horizon), Figure)
        self.output_type = Labelled if model.classes else record("Forecast", forecasts, BaseModel)
        self.form = [Control(name, "numbers") for name in self._columns]

    def sample(self, length: int) -> dict[str, list[float]]:
        return {name: [float(n + 1) for n in range(length)] for name in self._columns}

    def check(self, inputs: list[Any], **options: Any) -> list[Any]:
        pasts = [[x] if isinstance(x, list) else values_of(x) for x in inputs]
        for number, columns in enumerate(pasts):
            if len(set(map(len, columns))) > 1:
                lengths = ", ".join(str(len(column)) for column in columns)
                raise ValueError(f"inputs[{number}]: the columns' lengths differ: {lengths}")
        return [dict(zip(self._columns, columns, strict=True)) for columns in pasts]
