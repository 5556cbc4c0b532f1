"""
Share tensors with PyTorch, and give their memory back at a known line.

[`borrow`](@ref) and [`lend`](@ref) exchange arrays without a copy. [`release!`](@ref),
[`@scope`](@ref) and [`keep`](@ref) say how long they are held. [`Objective`](@ref) hands a
torch model's weights and gradient to an optimiser written in Julia.
"""
module PyBridge

using Libdl: Libdl
using LinearAlgebra:
    LinearAlgebra,
    Adjoint,
    BlasFloat,
    Diagonal,
    Hermitian,
    LowerTriangular,
    Symmetric,
    Transpose,
    UniformScaling,
    UpperTriangular,
    tril,
    triu
using Random: Random
using Serialization: Serialization, AbstractSerializer

include("api.jl")
include("errors.jl")

# A folder uses only those before it.

include("abi/private.jl")
include("abi/faults.jl")
include("abi/cpython.jl")
include("abi/dlpack.jl")
include("abi/return_queue.jl")
include("abi/write_queue.jl")

include("ownership/chain.jl")
include("ownership/device.jl")
include("ownership/tracing.jl")
include("ownership/lease.jl")
include("ownership/loan.jl")
include("ownership/ledger.jl")
include("ownership/watch.jl")
include("ownership/reachable.jl")

include("python/gate.jl")
include("python/pulse.jl")
include("python/precompiling.jl")
include("python/start.jl")
include("python/object.jl")
include("python/contract.jl")
include("python/scope.jl")
include("python/items.jl")
include("python/loop.jl")
include("python/exceptions.jl")
include("python/writes.jl")
include("python/to_python.jl")
include("python/from_python.jl")
include("python/entry.jl")
include("python/copies.jl")
include("python/nogil.jl")
include("python/output.jl")
include("python/cells.jl")

include("exchange/handle.jl")
include("exchange/aliasing.jl")
include("exchange/broadcast.jl")
include("exchange/borrow.jl")
include("exchange/borrow_torch.jl")
include("exchange/typed.jl")
include("exchange/lend.jl")

include("arrays/storage.jl")
include("arrays/traced.jl")
include("arrays/integers.jl")
include("arrays/interpreter.jl")
include("arrays/tracer.jl")
include("arrays/program.jl")
include("arrays/backlog.jl")
include("arrays/landing.jl")
include("arrays/torch_array.jl")
include("arrays/widened.jl")
include("arrays/views.jl")
include("arrays/wrappers.jl")
include("arrays/elementwise.jl")
include("arrays/host_copies.jl")
include("arrays/reductions.jl")
include("arrays/algebra.jl")
include("arrays/matrices.jl")
include("arrays/in_place.jl")
include("arrays/rehearsal.jl")
include("arrays/hints.jl")

include("governor/reclaim.jl")
include("governor/out_of_memory.jl")

include("report/holdings.jl")
include("report/report.jl")

include("training/objective.jl")
include("training/named.jl")
include("training/steps.jl")
include("training/line_search.jl")
include("training/operators.jl")
include("training/rule_identity.jl")
include("training/formula.jl")
include("training/nested_state.jl")
include("training/update_rule.jl")
include("training/roles.jl")
include("training/optimizer.jl")
include("training/device_step.jl")

include("autodiff/nested.jl")
include("autodiff/pullback.jl")
include("autodiff/unknown_gradient.jl")
include("autodiff/torch_function.jl")
include("autodiff/layer.jl")

include("precompile.jl")

function __init__()
    register_error_hint(hint_at_copies, MethodError)
    register_error_hint(hint_at_copy, TypeError)
    return trace!(get(ENV, "PYBRIDGE_TRACE", "") ∉ ("", "0"))
end

end
