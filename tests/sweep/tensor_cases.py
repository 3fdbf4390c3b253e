from sweep import NUMBERS, Values, case

CASES = [
    case("x.cumsum(dim)", x=Values((5,), (3, 4)), dim=[0, -1, 2], dtypes=NUMBERS),
    case("x.mul_(y)", x=Values((3, 4)), y=Values((4,), (3, 1))),
]
