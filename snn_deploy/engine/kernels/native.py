"""Compiles a kernel for this CPU, which takes some tens of milliseconds, and runs it on torch's threads."""

import ctypes
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from llvmlite import binding
from llvmlite import ir as llvm

from snn_deploy.engine.kernels.code import INDEX, Array, Code, Value, Variable, type_of

WORK_FOR_A_THREAD = 2**15  # elements; fewer are done before another thread has woken
NEXT_JOB, JOBS, FIRST_ARGUMENT = range(3)  # in the block of 64-bit words that a kernel is given

# An argument, as the caller gives it and as the kernel's writer gets it.
Memory = TypeVar("Memory", np.ndarray, Array)
Size = TypeVar("Size", int, Value)

Writer = Callable[..., None]
Kinds = tuple[np.dtype | None, ...]


class Call:
    """Jobs 0 to `jobs` - 1, to be done in any order. `work` is about the number of elements that they touch.

    `write(code, *settings, job, *arguments)` writes one job, and is called once for each `settings` and set
    of dtypes. It gets each array as an `Array` of the memory from its start, and each integer as a `Value`.
    """

    def __init__(
        self,
        write: Writer,
        settings: tuple[Hashable, ...],
        jobs: int,
        *arguments: np.ndarray | int,
        work: int,
    ) -> None:
        kinds = tuple([each.dtype if isinstance(each, np.ndarray) else None for each in arguments])
        words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        self._block = (ctypes.c_int64 * (FIRST_ARGUMENT + len(words)))(0, jobs, *words)
        self._function, owner = _compiled(write, settings, kinds)
        self._kept_alive = owner, arguments
        self._threads = min(torch.get_num_threads(), jobs, work // WORK_FOR_A_THREAD)

    def run(self) -> None:
        self._block[NEXT_JOB] = 0
        if self._threads <= 1:
            self._function(self._block)
        elif parallel := _torch_openmp():
            parallel(self._function, self._block, self._threads, 0)
        else:
            with ThreadPoolExecutor(self._threads) as pool:
                list(pool.map(self._function, [self._block] * self._threads))

    def run_with(self, first_argument: int) -> None:
        self._block[FIRST_ARGUMENT] = first_argument
        self.run()


@cache
def has_wide_registers() -> bool:
    """Whether there are 32 registers of 16 floats."""
    return bool(binding.get_host_cpu_features().get("avx512f"))


@cache
def _torch_openmp() -> Any:
    """Torch's threads spin when idle, and would take the cores from threads of our own."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@lru_cache(maxsize=256)
def _compiled(write: Writer, settings: tuple[Hashable, ...], kinds: Kinds) -> tuple[Any, Any]:
    """The function, and what owns its machine code."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
    )
    module = _module(write, settings, kinds)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    owner = binding.create_mcjit_compiler(parsed, machine)
    owner.finalize_object()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(owner.get_function_address("kernel")), owner


def _module(write: Writer, settings: tuple[Hashable, ...], kinds: Kinds) -> Any:
    """Every thread runs the same function, which takes jobs until none is left."""
    module = llvm.Module()
    function = llvm.Function(module, llvm.FunctionType(llvm.VoidType(), [INDEX.as_pointer()]), "kernel")
    builder = llvm.IRBuilder(function.append_basic_block())
    code, block = Code(builder), Array(builder, function.args[0], INDEX)

    def argument(word: Value, dtype: np.dtype | None) -> Value | Array:
        if dtype is None:
            return word
        element = type_of(dtype)
        return Array(builder, builder.inttoptr(word.raw, element.as_pointer()), element, dtype.kind != "u")

    def next_job() -> Value:
        return Value(builder, builder.atomic_rmw("add", (block + NEXT_JOB).pointer, INDEX(1), "monotonic"))

    arguments = [argument(block[index], dtype) for index, dtype in enumerate(kinds, FIRST_ARGUMENT)]
    job, jobs = Variable(next_job()), block[JOBS]
    with code.as_long_as(lambda: job.value < jobs):
        write(code, *settings, job.value, *arguments)
        job.value = next_job()
    builder.ret_void()
    return module
