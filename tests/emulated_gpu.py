"""A `cuda` device for machines that have none: CPU tensors with real values, under CUDA's rules.

A tensor is "on the GPU" if its storage carries an `Allocation`. Every torch call is checked, and
these fail as they do on a card:

- operands, or a generator, on different devices;
- NumPy on a GPU tensor;
- waiting for the device, or copying from the host, while a graph is captured;
- allocating more than the card holds.

Graphs replay their operations on the same memory, so whatever a capture froze stays frozen.
Nothing here says anything about Triton, NCCL, the driver or speed.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # a dispatch mode imports it, and it must not see the patches below
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fieldflow.core import speedups

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
PARSE_TO, CPU_GENERATOR = torch._C._nn._parse_to, torch.Generator

IGNORE_DEVICES = {
    *("__set__", "_has_compatible_shallow_copy_type", "_parse_to", "device"),
    *("expand_as", "view_as", "reshape_as", "result_type"),
}
WAIT_FOR_THE_DEVICE = {
    *("__bool__", "__float__", "__index__", "__int__", "item", "tolist"),
    *("allclose", "bincount", "equal", "masked_select", "nonzero", "unique"),
}
FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
TAKE_NO_HOST_SCALAR = {"cat", "stack", "gather", "index_select", "searchsorted"}


class Allocation:
    """Counts a storage against the card's memory for as long as the storage lives."""

    def __init__(self, card, size):
        self.card, self.size = card, size
        card.allocated += size

    def __del__(self):
        self.card.allocated -= self.size


def on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "allocation")


def is_gpu(device):
    return torch.device(device).type == "cuda"


def tensors_in(values):
    """Far quicker than pytree, and this runs on every call."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


class Card(TorchFunctionMode):
    def __init__(self, memory):
        super().__init__()
        self.memory, self.allocated = memory, 0
        self.peak = self.highest = 0  # since the last reset, and ever
        self.capturing = False
        self.refusals = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in IGNORE_DEVICES:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self.move(name, *args, **kwargs)

        operands = tensors_in([*args, *kwargs.values()])
        uses_gpu = any(map(on_gpu, operands))
        result_on_gpu = uses_gpu if kwargs.get("device") is None else is_gpu(kwargs["device"])
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if name in FROM_HOST_DATA:
            result = function(*args, **kwargs)
            if on_gpu(result) != result_on_gpu and not (uses_gpu and name == "tensor"):
                self.wait("a copy from the host")
                result = result.clone()
            return self.place(result) if result_on_gpu else result
        if uses_gpu:
            self.check(name, args, operands)
        if (generator := kwargs.get("generator")) is not None:
            self.wait("drawing from a generator")
            if is_gpu(generator.device) != result_on_gpu:
                raise RuntimeError(f"{name}: the generator and the result differ in being on cuda")
        result = function(*args, **kwargs)
        return self.place(result) if result_on_gpu and name != "copy_" else result

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and on_gpu(tensor):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        return getter(tensor)

    def move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = parse_to(*args, **kwargs)[:2] if name == "to" else (name, None)
        ends_on_gpu = on_gpu(tensor) if device is None else is_gpu(device)
        if travels := ends_on_gpu != on_gpu(tensor):
            self.wait("a copy between devices")
        moved = tensor.to(dtype or tensor.dtype, copy=copy or travels)
        return self.place(moved) if ends_on_gpu else moved

    def check(self, name, args, operands):
        """For a call with at least one operand on the GPU."""
        if name in ("numpy", "__array__"):
            raise TypeError("a cuda tensor cannot become a NumPy array")
        if name in WAIT_FOR_THE_DEVICE:
            self.wait(name)
        strays = [operand for operand in operands if not on_gpu(operand)]
        if name in ("__getitem__", "__setitem__"):
            indices = tensors_in([args[1]])
            if name == "__getitem__" and any(index.dtype == torch.bool for index in indices):
                self.wait("indexing by a mask")
            # A GPU tensor takes indices from either side, and a plain slice takes any values.
            may_copy = not any(on_gpu(index) for index in indices) or on_gpu(args[0])
            values = tensors_in(args[2:]) if indices else []
            allowed = may_copy and all(on_gpu(v) == on_gpu(args[0]) or not v.dim() for v in values)
        elif name == "copy_":
            allowed = True
        else:
            allowed = name not in TAKE_NO_HOST_SCALAR and not any(s.dim() for s in strays)
        if strays and not allowed:
            raise RuntimeError(f"{name}: its operands are on both cuda and cpu")
        if any(stray.dim() for stray in strays):
            self.wait("a copy from the host")

    def wait(self, what):
        if self.capturing:
            raise RuntimeError(f"CUDA error: {what} is not permitted in a capture")

    def place(self, result):
        for tensor in tensors_in([result]):
            if not on_gpu(tensor):
                storage = tensor.untyped_storage()
                # A recording keeps every intermediate alive, where a card would reuse them.
                size = 0 if self.capturing else storage.nbytes()
                if self.allocated + size > self.memory:
                    self.refusals += 1
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} B")
                storage.allocation = Allocation(self, size)
                self.peak = max(self.peak, self.allocated)
                self.highest = max(self.highest, self.peak)
        return result

    @contextmanager
    def capture(self, graph, pool=None, stream=None, **options):
        graph.handle = pool or object()
        self.capturing = True
        try:
            with graph:
                yield
        finally:
            self.capturing = False


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.operations.append((operation, args, kwargs or {}, tree_leaves(result)))
        return result

    def pool(self):
        return self.handle

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, args, kwargs, outputs in self.operations:
                fresh = tensors_in([operation(*args, **kwargs)])
                for output, values in zip(tensors_in(outputs), fresh, strict=True):
                    output.data.copy_(values)


class Generator(CPU_GENERATOR):
    """A GPU's state has another length than a CPU's, which resuming relies on."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.extra = int(is_gpu(device))

    @property
    def device(self):
        return GPU if self.extra else CPU

    def get_state(self):
        return torch.nn.functional.pad(super().get_state(), (0, self.extra))

    def set_state(self, state):
        return super().set_state(state[: len(state) - self.extra].clone())


def parse_to(*args, **kwargs):
    """For `to(tensor)`, which would otherwise see the tensor's true device."""
    with torch._C.DisableTorchFunction():
        device, *rest = PARSE_TO(*args, **kwargs)
        like_gpu = args and isinstance(args[0], Tensor) and on_gpu(args[0])
    return (GPU if like_gpu else device, *rest)


def no_triton(function, **options):
    raise RuntimeError("Cannot find a working triton installation")


@contextmanager
def emulated_gpu(memory=16e9):
    """Inside, `device: auto` finds one card with that many bytes. Yields the `Card`."""
    card = Card(memory)

    def nothing(*args):
        return None

    def anywhere(*args):
        return nullcontext()

    def new_stream():
        return SimpleNamespace(wait_stream=nothing)

    cuda = mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_name=lambda device=None: "emulated GPU",
        mem_get_info=lambda device=None: (card.memory - card.allocated, card.memory),
        memory_allocated=lambda device=None: card.allocated,
        max_memory_allocated=lambda device=None: card.peak,
        reset_peak_memory_stats=lambda device=None: setattr(card, "peak", card.allocated),
        CUDAGraph=Graph,
        graph=card.capture,
        **dict.fromkeys(["Stream", "current_stream"], new_stream),
        **dict.fromkeys(["device", "device_of", "stream"], anywhere),
        **dict.fromkeys(["manual_seed", "get_rng_state", "set_rng_state", "synchronize"], nothing),
    )
    with ExitStack() as stack:
        stack.enter_context(cuda)
        stack.enter_context(mock.patch.multiple(torch, Generator=Generator, compile=no_triton))
        stack.enter_context(mock.patch.object(torch._C._nn, "_parse_to", parse_to))
        stack.callback(speedups._compiler_failure.cache_clear)
        yield stack.enter_context(card)
