"""What to use in place of the PyTorch names that Sampan lacks."""

_INSTEAD = {
    "FloatTensor": "sampan.tensor(data, dtype=sampan.float32)",
    "LongTensor": "sampan.tensor(data, dtype=sampan.int64)",
    "amp": 'sampan.compile(step, precision="bf16"), which needs no loss scaling',
    "autocast": 'sampan.compile(step, precision="bf16")',
    "distributed": "Trainer, under mpiexec or srun",
    "jit": "sampan.compile",
    "linalg": "sampan.norm for a vector norm; the rest has no counterpart",
    "masked_select": "input[mask], or in compiled code sampan.where",
    "onnx": "sampan.formats.onnx",
    "profiler": "the profile() method of a compiled function",
    "use_deterministic_algorithms": "nothing: runs always repeat",
}


def missing_name(name: str) -> AttributeError:
    advice = f"; in its place, use {_INSTEAD[name]}" if name in _INSTEAD else ""
    return AttributeError(f"module 'sampan' has no attribute {name!r}{advice}")
