from sweep import Values, case

CASES = [
    case("m(x)", module="nn.BatchNorm1d(3, momentum=rate)", x=Values((4, 3)), rate=[0.1, None]),
]
