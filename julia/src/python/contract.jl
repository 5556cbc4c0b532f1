# Every name that crosses the border. `pybridge/_contract.py` has the same two lists, and the halves
# compare them when they meet.

"This module's functions that Python asks for. None is scoped, so that top-level definitions last."
const JULIA_SERVES = Symbol.(split(
    """
    evaluate_code evaluate_file describe nogil_for_python shares_device
    evaluate_cell variable_setter get_variable
    copy_for_python serialize_for_python deserialize_for_python
    open_scope close_scope keep_for_python release! end_borrows_of stats trace!
    climb collections holdings objective_around loss_for_python update_rule forward_for_torch
    saved_generator restore_generator
    """,
))

"What Julia asks of the Python half."
const PYTHON_SERVES = Symbol.(split(
    """
    JuliaValue JuliaSymbol JuliaError Operator Objective
    project_to_load
    check weigh maybe_reclaim checks_automatically govern reclaim is_out_of_memory holders
    report LeakCheck leak_complaint
    new_engine engine_parts engine_vectors share_lock twin_of front_of close_engine sync metrics
    before_use after_write guarded
    Batch new_batches differentiate evaluate hvp Replay replay_evaluate replay_hvp
    differentiate_flat new_operator operator_parts operator_times operator_dense release
    staged_lists fetch_staged write_staged store_state form_units outlines store_resident
    note_progress reserve_state reserve_compact check_room back_up
    outline new_storage tensor_of on_host copy_into draw_into reduce_into multiply_into
    take_into put_into compute_into run_kernels sum_kernel reduce_kernel norm_kernels
    Runner weight_names module_weights module_buffers is_training load_weights run_forward run_backward
    start_watch
    """,
))

"What exchange asks of the Python half. These need no package but torch."
const EXCHANGE_SERVES = Symbol.(split(
    """
    Refusal describe clear_frames caller KeyboardInterrupt passed_through_julia
    NONE_IS_NO_TENSOR offer capsule_of forbid_resizing torch_exchange_api torch_names
    note_write may_be_saved has_graph view_of with_graph takes_versioned import_capsule
    share_process write_output exit_python lacking julia_waits torch_waits empty_cache
    TOMBSTONE named_tuple_class unbox_numpy_scalar number
    """,
))

const FOUND = Dict{Symbol, PyPtr}()

"The Python object that the contract calls `name`. It is never freed."
function python(name::Symbol)
    return get!(FOUND, name) do
        HALF.resolve == NULL && throw(SetupError(PYTHON.fault))
        name in EXCHANGE_SERVES || connect_halves()
        call(HALF.resolve, (String(name),))
    end
end

call(name::Symbol, @nospecialize(args...)) = call(python(name), Any[args...])

"""
Call what the contract calls `name`, through the gate, and give `receive` of its result. An array with
no memory to share is copied.
"""
function ask(
    name::Symbol,
    @nospecialize(args...);
    receive::F = as_result,
    options...,
) where {F}
    list = Any[args...]
    return cross(; options...) do
        consume(receive, call(python(name), list, (), Outbound(true)))
    end
end

"The contract's `resolve` and, once the halves have met, the classes that conversion looks for."
mutable struct PythonHalf
    resolve::PyPtr
    JuliaValue::PyPtr
    JuliaSymbol::PyPtr
    JuliaError::PyPtr
    Operator::PyPtr
    Objective::PyPtr
end

const HALF = PythonHalf(NULL, NULL, NULL, NULL, NULL, NULL)

halves_connected() = HALF.Objective != NULL

"Import the Python half, and check that it fits. No Python error can be translated until then."
function import_half()
    path, file_input = python_file("adopt"), 257
    code = checked(CPython.Py_CompileString(read(path, String), path, file_input))
    loaded = consume(code -> CPython.PyImport_ExecCodeModule("_pybridge_adopt", code), code)
    names = join(JULIA_SERVES, ' '), join([EXCHANGE_SERVES; PYTHON_SERVES], ' ')
    ours = string(pkgversion(@__MODULE__)), pkgdir(@__MODULE__)
    answer = call(attribute(checked(loaded), :adopt), Any[path, ours..., names...])
    if isinstance(answer, py.str)
        PYTHON.fault = as_string(answer)
        throw(SetupError(PYTHON.fault))
    end
    HALF.resolve = answer
    # Translating an error needs these, and Python may then have no stack left to look them up.
    return foreach(python, (:describe, :Refusal))
end

"Give the Python half the way into Julia."
function connect_halves()
    halves_connected() || guarded(() -> with_temporaries(introduce_halves))
    return nothing
end

function introduce_halves()
    lacking = consume(as_result, call(:lacking))
    isempty(lacking) ||
        throw(SetupError(
            "this needs the Python half of pybridge, and that needs $(join(lacking, ", ")). " *
                "Run `$(Base.shell_escape(PYTHON.executable, "-m", "pip", "install", lacking...))`.",
        ))
    for name in fieldnames(PythonHalf)[2:end]
        setfield!(HALF, name, call(HALF.resolve, (String(name),)))
    end
    pyimport("pybridge._gate").connect(
        entry_points()...,
        Int(ReturnQueue.deleter()),
        CPython.field_address(PYTHON, :unmarked),
    )
    return use_pythons_project()
end
