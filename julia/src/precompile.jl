# Python cannot run during precompilation, so these stand in for a workload: they are the methods
# that the first calls reach through dynamic dispatch.

precompile(serve_python, (Ptr{Cvoid},))
precompile(call_julia_value, (TaskState, PyPtr))
precompile(serve_request, (TaskState, PyPtr))
precompile(python_exception, (Any, Vector{Union{Ptr{Nothing}, Base.InterpreterIP}}))
precompile(evaluate_code, (String,))
precompile(evaluate_file, (String,))
precompile(pyimport, (String,))
precompile(borrow, (Object,))
precompile(exit_scope, (Scope,))
precompile(climb, (String,))
precompile(reclaim, ())
precompile(holdings, ())
precompile(maybe_reclaim, ())
precompile(hear_signals, ())
precompile(run_for_python, (TaskState, Any, Vector{Any}, Tuple{}))
precompile(step_on_device!, (Any, Vector{Any}, Object, Bool))
precompile(prepare_landing, (DeviceStep, Backlog))
precompile(trace, (Any, Vector{Any}))
precompile(rule_identity, (Any,))
precompile(land_group!, (Vector{Any},))
precompile(element_of, (Broadcasted, Reading))
precompile(postpone!, (Backlog, Operand, Node, Vector{Node}))
precompile(owned_outright, (RuleState,))
precompile(println, (PythonStream, String))

for T in (Any, Nothing, Bool, Int, Float64, String, PyPtr, Object)
    precompile(to_python, (T, Outbound))
end

for T in (Float32, Float64, Int64), N in 0:5
    precompile(Wrapper{T, N}(), (Lease, Layout))
    precompile(packed_handle, (Wrapper{T, N}, Lease, DLPack.DLTensor, Bool))
    precompile(lend, (Array{T, N},))
    precompile(new_tensor, (Array{T, N}, Symbol, Bool))
    precompile(new_tensor, (TensorHandle{T, N}, Symbol, Bool))
end
