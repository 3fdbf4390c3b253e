"""Random edits to trees of modules that share their parts, made in Sampan and in PyTorch."""

import copy
import pickle
import random
from collections import OrderedDict

import pytest
from helpers import examples

import sampan as sp

NAMES = "abcd"


class World:
    """Modules, of which each may hold only later ones, and tensors that they can share."""

    def __init__(self, library):
        self.library, nn = library, library.nn
        self.modules = [
            *(nn.Module(), nn.Sequential(), nn.ModuleDict(), nn.Module(), nn.ModuleList()),
            *(nn.Sequential(OrderedDict(first=nn.ReLU())), nn.ParameterList()),
            *(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, affine=False), nn.Module()),
        ]
        library.nn.init.ones_(self.modules[7].weight)
        self.parameters = [nn.Parameter(library.full((1,), n + 2.0)) for n in range(3)]
        self.tensors = [library.full((1,), n + 5.0) for n in range(3)]

    def edit(self, rng):
        position = rng.randrange(len(self.modules) - 1)
        module, child = self.modules[position], rng.choice(self.modules[position + 1 :])
        parameter, tensor = rng.choice(self.parameters), rng.choice(self.tensors)
        name, value = rng.choice(NAMES), rng.choice([child, parameter, tensor, None, 1])
        kind, index, flag = type(module).__name__, rng.randrange(-2, 3), rng.random() < 0.5
        name = rng.choice([name, "bias", "weight"]) if kind in ("Linear", "BatchNorm1d") else name
        edits = []
        if kind in ("Sequential", "ModuleList"):
            edits += [
                lambda: module.append(child),
                lambda: module.extend([child, child]),
                lambda: module.insert(
                    len(module) if position == 5 else index % (len(module) + 1), child
                ),
                lambda: module.__setitem__(index, child if flag else None),
                lambda: module.__delitem__(index if flag else slice(index, None, 2)),
                lambda: setattr(self.modules[0], name, module[index:]),
            ]
        elif kind == "ModuleDict":
            edits += [
                lambda: module.update({name: child, "d": child if flag else None}),
                lambda: module.__setitem__(name, child),
                lambda: module.pop(name),
            ]
        elif kind == "ParameterList":
            edits += [
                lambda: module.append(parameter if flag else tensor.clone()),
                lambda: module.__setitem__(index, parameter),
                lambda: setattr(module, name, parameter),
                lambda: setattr(self.modules[0], name, module[index:]),
            ]
        else:
            edits += [lambda: setattr(module, name, value)] * 4 + [lambda: delattr(module, name)]
            edits += [lambda: module._buffers.pop(name), lambda: module._modules.pop(name)]
            if getattr(module, name, 1) is not None:  # Sampan lets any member take None's place
                edits += [
                    lambda: module.register_parameter(name, parameter if flag else None),
                    lambda: module.register_buffer(name, rng.choice([tensor, parameter]), flag),
                    lambda: module.register_buffer(name, None),
                    lambda: module.add_module(name, child if flag else None),
                ]
        try:
            rng.choice(edits)()
        except (TypeError, KeyError, IndexError, AttributeError) as error:
            return type(error)


def outline(modules):
    """All that the modules list, with each object numbered by its first appearance."""
    numbers = {}

    def numbered(pairs):
        return [(name, numbers.setdefault(id(x), len(numbers))) for name, x in pairs]

    def listings(module):
        visited = []
        module.apply(visited.append)
        yield numbered(enumerate(visited))
        yield numbered(module.named_children())
        yield numbered(module.state_dict(keep_vars=True).items())
        yield [(name, x.tolist()) for name, x in module.state_dict(prefix="p.").items()]
        yield numbered(enumerate(module.parameters(recurse=False)))
        yield numbered(enumerate(module.buffers()))
        for walk in (module.named_modules, module.named_parameters, module.named_buffers):
            yield numbered(walk())
            yield numbered(walk(prefix="p", remove_duplicate=False))
        if hasattr(module, "__len__"):
            yield numbered(enumerate(module.values() if hasattr(module, "values") else module))

    return [list(listings(module)) for module in modules]


def worlds(torch, seed):
    pair = World(sp), World(torch)
    for step in range(80):
        ours, peer = (world.edit(random.Random(f"{seed} {step}")) for world in pair)
        assert ours is peer, f"edit {step}"
    return pair


@pytest.mark.parametrize("seed", range(examples(20)))
def test_members_have_pytorchs_names_order_and_sharing(seed, torch):
    ours, peer = worlds(torch, seed)
    expected = outline(peer.modules)
    assert outline(ours.modules) == expected
    assert outline(copy.deepcopy(ours.modules)) == expected
    assert outline(pickle.loads(pickle.dumps(ours.modules))) == expected


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("seed", range(examples(15)))
def test_loading_reports_and_changes_what_pytorchs_does(seed, assign, torch):
    def loaded(world):
        root, rng = world.library.nn.ModuleList(world.modules), random.Random(seed)
        state = {
            key + rng.choice(["", "", "", "", "x", ".x"]): x + number
            for number, (key, x) in enumerate(root.state_dict().items())
        }
        state |= {f"{rng.randrange(11)}.{name}.x": world.tensors[0] for name in NAMES}
        missing, unexpected = root.load_state_dict(state, strict=False, assign=assign)
        # PyTorch excuses this counter, which its oldest files lack.
        missing = [key for key in missing if not key.endswith("num_batches_tracked")]
        return missing, unexpected, outline([root]), [x.requires_grad for x in root.parameters()]

    ours, peer = map(loaded, worlds(torch, seed))
    assert ours == peer
