"""`workload.routing`: which experts the tokens choose."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from stress.fields.problems import ByKind, FieldError, one_or_many
from stress.fields.units import Count, Fraction, Index, Section, parse_count
from stress.scenario.numerals import DecimalMark

_Load = Annotated[float, Field(ge=0, le=1e30)]
_LOADS = TypeAdapter(list[_Load])


def non_negative(value: Any) -> int:
    count = parse_count(value)
    if count < 0:
        raise ValueError(f"must be 0 or more, got {count}")
    return count


class _Routing(Section):
    # Keeps each token within `model.topk_groups` of the `model.groups` groups of experts.
    group_limited: bool = False


class Uniform(_Routing):
    """Every expert is equally likely."""

    kind: Literal["uniform"] = "uniform"


class GroupLimited(_Routing):
    """Uniform, within each token's best groups of experts, as DeepSeek-V3 routes."""

    kind: Literal["group_limited"]
    group_limited: Literal[True] = True


class Zipf(_Routing):
    """The n-th most popular expert has weight n ** -alpha."""

    kind: Literal["zipf"]
    alpha: float = Field(default=1.2, ge=0, le=10)


class HotExperts(_Routing):
    """A few experts hold `share` of the weight. `experts` is how many, or a list of which."""

    kind: Literal["hot_experts"]
    experts: Annotated[int | list[int], one_or_many(non_negative)] = 1
    share: Fraction = 0.8


class HotRank(_Routing):
    """The experts of one rank hold `share` of the weight."""

    kind: Literal["hot_rank"]
    rank: Index = 0
    share: Fraction = 0.8


class HotNode(_Routing):
    """The experts of one node hold `share` of the weight."""

    kind: Literal["hot_node"]
    node: Index = 0
    share: Fraction = 0.8


class MovingHotspot(_Routing):
    """A hot rank that starts at rank 0 and moves on after `every` steps."""

    kind: Literal["moving_hotspot"]
    every: Count = 10
    share: Fraction = 0.8


def _as_layers(loads: list[Any]) -> list[Any]:
    return loads if loads and isinstance(loads[0], list) else [loads]


def _checked_loads(value: Any) -> Any:
    """pydantic would report a bad load once for each form that the list may have."""
    if not isinstance(value, list):
        raise ValueError("expected a list of loads, one such list for each layer, or a file")
    layers = _as_layers(value)
    for index, loads in enumerate(layers):
        place = (index,) if layers is value else ()
        if not isinstance(loads, list) or len(loads) != len(layers[0]):
            raise FieldError(place, f"expected {len(layers[0])} loads, as in the first layer")
        try:
            _LOADS.validate_python(loads)
        except ValidationError as error:
            at = error.errors()[0]["loc"]
            raise FieldError((*place, *at), "expected a number from 0 to 1e30") from None
    return value


class Recorded(_Routing):
    """Each expert's weight is its entry in `loads`: a list, one for each layer, or a file."""

    kind: Literal["recorded"]
    loads: Annotated[list[_Load] | list[list[_Load]], BeforeValidator(_checked_loads)]
    # Of the file, where its own numbers do not show it.
    decimal_mark: DecimalMark | None = None

    @property
    def layers(self) -> list[list[float]]:
        """The model's layers take these in turn."""
        return _as_layers(self.loads)


Routing = Annotated[
    Uniform | GroupLimited | Zipf | HotExperts | HotRank | HotNode | MovingHotspot | Recorded,
    Field(discriminator="kind"),
    ByKind,
]
