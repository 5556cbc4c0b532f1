"""Every name of torch's that it does not promise to keep. Each is looked up at its first use."""

import operator
import pkgutil
from typing import Any

# Attributes of tensors, storages and modules.
version = operator.attrgetter("_version")  # how often it has been written in place
base = operator.attrgetter("_base")  # what it is a view of, or None
storage_id = operator.attrgetter("_cdata")
children = operator.attrgetter("_modules")
own_parameters = operator.attrgetter("_parameters")
own_buffers = operator.attrgetter("_buffers")
unsaved_buffer_names = operator.attrgetter("_non_persistent_buffers_set")

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
TENSOR_HOOKS = "_backward_hooks"
GRADIENT_HOOKS = "_post_accumulate_grad_hooks"
HOOK_TABLE_SUFFIX = "_hooks"  # somewhere in the name of each of a module's tables of hooks
SAVED_PREFIX = "_raw_saved_"  # of a graph node's saved tensors
STORAGE_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")
BACKWARD_ENGINE = "_engine_run_backward"  # as `torch.autograd.backward` finds it, in its module

NEEDED = {
    "no_torch_functions": "torch._C:DisableTorchFunction",
    "no_subclass_functions": "torch._C:DisableTorchFunctionSubclass",
    "plain_torch_function": "torch._C:_disabled_torch_function_impl",
    "make_subclass": "torch:Tensor._make_subclass",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "sparse_indices": "torch:Tensor._indices",
    "sparse_values": "torch:Tensor._values",
    "SavedTensor": "torch._C:_autograd.SavedTensor",
    "is_transformed": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "untransformed": "torch._C:_functorch.get_unwrapped",
    "nodes_made": "torch._C:_autograd._get_sequence_nr",  # so far, by this thread
    "CompileError": "torch._dynamo.exc:TorchDynamoException",
    "inductor": "torch._inductor:compile",
    "weight_norm": "torch:_weight_norm",
    "copy_each": "torch:_foreach_copy_",
    "aten_norm_each": "torch:ops.aten._foreach_norm",
    "aten_mul_each": "torch:ops.aten._foreach_mul_",
    "aten_div_each": "torch:ops.aten._foreach_div_",
    "aten_zero_each": "torch:ops.aten._foreach_zero_",
    "aten_to_copy": "torch:ops.aten._to_copy",
    "aten_is_alike": "torch:ops.aten._has_compatible_shallow_copy_type",
}

# None where this torch lacks one. Each has a way round that costs speed, memory or detail.
OPTIONAL = {
    "run_backward": "torch.autograd.graph:_engine_run_backward",
    "lazy_clone": "torch:Tensor._lazy_clone",
    "address": "torch._C:_data_address",  # unlike `data_ptr`, it does not copy a lazy clone
    "tensor_users": "torch:Tensor._use_count",
    "storage_users": "torch._C:_storage_Use_Count",
    "swap_contents": "torch._C:_swap_tensor_impl",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "has_started_allocator": "torch._C:_accelerator_isAllocatorInitialized",
    "exact_division": "torch._inductor.config:eager_numerics.division_rounding",
    "empty_host_cache": "torch._C:_host_emptyCache",
    "free_blas_workspaces": "torch._C:_cuda_clearCublasWorkspaces",
}


def __getattr__(name: str) -> Any:
    if name not in NEEDED | OPTIONAL:
        raise AttributeError(name)
    try:
        found = pkgutil.resolve_name((NEEDED | OPTIONAL)[name])
    except AttributeError:
        if name in NEEDED:
            raise
        found = None
    return globals().setdefault(name, found)
