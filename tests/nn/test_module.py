"""What a module holds, and saving, loading and converting it."""

import copy
import dataclasses
import pickle

import pytest
from helpers import arrays_in, assert_close, assert_same

import sampan as sp
from sampan import nn
from sampan.nn.module import load_current


def tied_model(lib):
    model = lib.nn.Module()
    model.scale = lib.nn.Parameter(lib.ones(1))
    model.register_buffer("count", lib.zeros(1, dtype=lib.int64))
    model.register_buffer("mean", lib.zeros(3))
    model.embed = lib.nn.Embedding(4, 3)
    model.layers = lib.nn.ModuleList([lib.nn.GRU(3, 3, bidirectional=True), lib.nn.LayerNorm(3)])
    model.out = lib.nn.Linear(3, 4, bias=False)
    model.out.weight = model.embed.weight
    model.again = model.layers[1]
    model.scratch = lib.ones(2)
    return model


@pytest.mark.parametrize(
    "walk", ["named_parameters", "named_buffers", "named_modules", "state_dict"]
)
def test_names_and_their_order_are_pytorchs(walk, torch):
    ours, peer = (list(dict(getattr(tied_model(lib), walk)())) for lib in (sp, torch))
    assert ours == peer


def test_a_tied_weight_collects_both_gradients(mode):
    model = tied_model(sp)
    mode(lambda: (model.embed.weight.sum() + 2 * model.out.weight.sum()).backward())()
    assert_same(model.embed.weight.grad, sp.full((4, 3), 3.0))


def test_loading_copies_values_into_the_same_parameters():
    model, source = tied_model(sp), tied_model(sp)
    weight = model.embed.weight
    assert model.load_state_dict(source.state_dict()) == ([], [])
    assert_same(model.state_dict(), source.state_dict())
    source.embed.weight.data.zero_()
    assert model.out.weight is weight
    assert weight.all()


def test_a_load_that_does_not_fit_changes_nothing_and_lists_every_problem():
    model = nn.LSTM(2, 2)
    before, state = arrays_in(model.state_dict()), nn.LSTM(3, 2).state_dict()
    state["extra"] = state.pop("bias_hh_l0")
    message = r"bias_hh_l0 is missing; extra is unexpected; weight_ih_l0 .*\(8, 3\).*\(8, 2\)"
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert_same(model.state_dict(), before)
    del state["weight_ih_l0"]
    assert model.load_state_dict(state, strict=False) == (["weight_ih_l0", "bias_hh_l0"], ["extra"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_is_independent_and_still_tied(duplicate, device):
    model = tied_model(sp).to(device)
    twin = duplicate(model)
    assert_same(twin.state_dict(), model.state_dict())
    assert twin.out.weight is twin.embed.weight
    assert len(list(twin.parameters())) == len(list(model.parameters()))
    twin.scale.data.zero_()
    assert model.scale.item() == 1


def test_conversion_keeps_parameters_themselves_and_integers_as_they_are():
    model = tied_model(sp)
    weight, values = model.out.weight, model.out.weight.double()
    model.double()
    assert model.embed.weight is weight
    assert_close(weight, values)
    assert (model.mean.dtype, model.count.dtype) == (sp.float64, sp.int64)


def test_a_plain_tensor_cannot_take_a_parameters_place_by_accident():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"Linear\.weight is a parameter"):
        model.weight = model.weight * 2
    del model.weight
    model.weight = sp.ones(2, 2)
    assert list(model.state_dict()) == ["bias"]


def test_modes_and_functions_reach_every_module():
    model, visited = tied_model(sp), []
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())
    model.layers.apply(visited.append)
    assert visited == [*model.layers, model.layers]


def test_a_sequence_may_repeat_a_module():
    layer, x = nn.Linear(2, 2), sp.ones(2)
    model = nn.Sequential(layer, layer)
    assert_same(model(x), layer(layer(x)))
    assert (len(model), len(list(model.parameters()))) == (2, 2)


def test_repr_shows_the_tree():
    assert repr(nn.Sequential(nn.Linear(2, 3), nn.ReLU())) == (
        "Sequential(\n  (0): Linear(2, 3, bias=True)\n  (1): ReLU()\n)"
    )


def test_a_subclass_shapes_its_own_part_of_a_state_dict(torch):
    def run(t):
        class Renamed(t.nn.Linear):
            _version = 2

            def state_dict(self, *args, **kwargs):
                state = super().state_dict(*args, **kwargs)
                state[kwargs["prefix"] + "old"] = state.pop(kwargs["prefix"] + "weight") * 2
                return state

            def _load_from_state_dict(self, state, prefix, metadata, *rest):
                state[prefix + "weight"] = state.pop(prefix + "old") / metadata["version"]
                super()._load_from_state_dict(state, prefix, metadata, *rest)
                self.loaded = self.weight.item()

            def get_extra_state(self):
                return {"calls": 3}

            def set_extra_state(self, state):
                self.calls = state["calls"]

        source, model = (t.nn.Sequential(Renamed(1, 1)) for _ in range(2))
        t.nn.init.constant_(source[0].weight, 5)
        state = source.state_dict()
        return tuple(model.load_state_dict(state)), list(state), model[0].loaded, model[0].calls

    assert run(sp) == run(torch) == (([], []), ["0.bias", "0._extra_state", "0.old"], 5, 3)


def test_an_overridden_getattr_is_asked_for_each_member(mode):
    class Masked(nn.Linear):
        def __getattr__(self, name):
            value = super().__getattr__(name)
            return value * 0 if name == "weight" else value

    layer = copy.deepcopy(Masked(2, 2))
    layer.load_state_dict(nn.Linear(2, 2).state_dict())
    assert_same(mode(layer)(sp.ones(2)), layer.bias)
    assert layer.state_dict()["weight"].all()


def test_a_property_keeps_its_own_attribute_error():
    class Faulty(nn.Module):
        width = property(lambda self: self.wdith)

    with pytest.raises(AttributeError, match="wdith"):
        _ = Faulty().width


def test_a_buffer_that_a_call_replaces_stays_a_buffer(mode):
    class Counter(nn.Module):
        def forward(self, x):
            self.count = self.count + x

    model = Counter()
    model.register_buffer("count", sp.zeros(()), persistent=False)
    run = mode(model)
    for _ in range(3):
        run(sp.ones(()))
    assert [x.item() for x in model.buffers()] == [3]
    assert not model.state_dict()


def test_converting_like_a_tensor_takes_gradients_and_shared_buffers_along():
    model = tied_model(sp)
    model.out.register_buffer("mean", model.mean)
    model.scale.sum().backward()
    model.to(sp.zeros(1, dtype=sp.float64))
    assert (model.scale.grad.dtype, model.mean.dtype) == (sp.float64, sp.float64)
    assert model.count.dtype is sp.int64
    assert model.out.mean is model.mean
    with pytest.raises(TypeError, match="only to a floating-point dtype"):
        model.to(sp.int64)


def test_the_dicts_of_members_cannot_be_replaced():
    with pytest.raises(AttributeError, match="can be edited, but not replaced"):
        nn.Sequential()._modules = {"0": nn.ReLU()}


def test_a_module_that_the_first_release_pickled_keeps_its_members():
    members = {"inner": nn.Linear(1, 1), "mean": sp.ones(1), "scale": nn.Parameter(sp.ones(1))}
    model = nn.Module.__new__(nn.Module)
    model.__setstate__({**members, "absent": None, "_member_names": (*members, "absent")})
    assert list(model.state_dict()) == ["scale", "mean", "inner.weight", "inner.bias"]


def test_layers_are_where_the_pickles_of_the_first_release_look_for_them():
    homes = (
        "activations.ReLU arithmetic.Affine attention.MultiheadAttention cells.GRUCell crf.CRF "
        "containers.Sequential convolution.Conv2d dense.Linear embeddings.Embedding losses.L1Loss "
        "merging.Add noise.Dropout normalization.LayerNorm parameter.Parameter pooling.MaxPool2d "
        "recurrent.LSTM resampling.Upsample reshaping.Flatten sequences.SequencePool"
    )
    for module, name in (home.split(".") for home in homes.split()):
        assert pickle.loads(f"csampan.nn.{module}\n{name}\n.".encode()) is getattr(nn, name)


def test_tensors_without_versions_can_be_loaded_as_current():
    class Versioned(nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.saved_by = metadata.get("version")

    model = nn.Sequential(Versioned(1, 1))
    model.load_state_dict(dict(model.state_dict()))
    assert model[0].saved_by is None
    load_current(model, dict(model.state_dict()))
    assert model[0].saved_by == 3


def test_the_trainer_refuses_extra_state_that_its_files_cannot_hold(tmp_path):
    class Noted(nn.Linear):
        def get_extra_state(self):
            return "a note"

    model = Noted(1, 1)
    trainer = sp.Trainer(model, sp.optim.SGD(model.parameters(), 0.1), nn.MSELoss(), compile=False)
    with pytest.raises(TypeError, match="'_extra_state' is a str"):
        trainer.fit([(sp.ones(2, 1), sp.ones(2, 1))], epochs=1, out=tmp_path / "run")


def test_modules_that_compare_equal_each_keep_their_parameters():
    @dataclasses.dataclass
    class Scale(nn.Module):
        width: int

        def __post_init__(self):
            self.weight = nn.Parameter(sp.ones(self.width))

    assert len(list(nn.Sequential(Scale(1), Scale(1)).parameters())) == 2
