"""In-place forms, other names for the same function, and layers that find their own sizes."""

from sweep import Values, case, indices, mask

SQUARE, SMALL = Values((3, 3)), Values((3, 3), low=0.1, high=0.9)


def methods(names, arguments="", **variables):
    return case(f"getattr(x, name)({arguments})", name=names.split(), gradients=False, **variables)


CASES = [
    methods(
        "absolute_ acos_ asin_ asinh_ atan_ atanh_ ceil_ cos_ cosh_ digamma_ erf_ erfc_ erfinv_ "
        "exp2_ expm1_ frac_ lgamma_ log10_ log2_ logical_not_ logit_ nan_to_num_ negative_ "
        "reciprocal_ rsqrt_ sign_ sinh_ square_ tan_ tril_ triu_ trunc_ "
        "arccos arcsin arcsinh arctan arctanh conj fix resolve_conj sgn",
        x=SMALL,
        tolerance=1e-5,
    ),
    methods("acosh_ arccosh", x=Values((4,), low=1, high=3)),
    methods(
        "atan2_ copysign_ divide_ floor_divide_ ge_ gt_ hypot_ le_ lt_ ne_ logical_and_ "
        "logical_or_ logical_xor_ multiply_ subtract_ true_divide_ xlogy_ clamp_max_ clamp_min_ "
        "clip_ greater_equal less_equal not_equal",
        "y",
        x=SQUARE,
        y=SMALL,
    ),
    methods(
        "bitwise_and_ bitwise_left_shift_ bitwise_or_ bitwise_right_shift_ bitwise_xor_",
        "y",
        x=indices((5,), bound=99),
        y=indices((5,), bound=4),
        dtypes=["int64"],
    ),
    methods("swapaxes_ swapdims swapdims_ transpose_", "0, 1", x=Values((2, 3))),
    case(
        "c, v = x.clone, x[0]\n"
        "(c().addmm_(x, x), c().addbmm_(x[None], x[None]), c()[None].baddbmm_(x[None], x[None]),"
        "c()[0].addmv_(x, v), c().addr_(v, v), c().cumprod_(1), c().renorm_(2, 0, 1),"
        "c().index_copy_(0, i[:1], x[:1]), c().index_fill_(1, i, 2.0), "
        "c().index_put_((i, i), v[0]),"
        "c().masked_scatter_(b, x), c().scatter_reduce_(0, i[None], x, 'amax'), i.bitwise_not_(),"
        "c()[None].squeeze_(), v.ger(v), x.split_with_sizes([1, 2]), torch.row_stack([v, v]),"
        "torch.trapz(x))",
        x=SQUARE,
        i=indices((2,), bound=3),
        b=mask((3, 3)),
        gradients=False,
    ),
    case(
        "layer = getattr(nn, f'Lazy{name}{axes}d')(*sizes)\n"
        "y = layer(x.reshape(2, 4, *[1] * (axes - 1), -1))\n"
        "torch.tensor([*y.shape, *layer.weight.shape])",
        x=Values((2, 4, 3)),
        name=["Conv", "ConvTranspose"],
        sizes=[(5, 1)],
        axes=[2, 3],
        dtypes=["float32"],
        compiles=False,
    ),
]
