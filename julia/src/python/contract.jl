# Every name that crosses the border. `pybridge/_contract.py` has the same two lists, and the halves
# compare them when they meet.

"This module's functions that Python asks for. None is scoped, so that top-level definitions last."
const JULIA_SERVES = Symbol.(split(
    """
    evaluate_code evaluate_file describe nogil_for_python shared_device
    evaluate_cell variable_setter get_variable
    copy_for_python serialize_for_python deserialize_for_python
    open_scope close_scope keep_for_python release! end_borrows_of stats trace!
    climb collections holdings objective_around loss_for_python update_rule forward_for_torch
    """,
))

"What Julia asks of the Python half."
const PYTHON_SERVES = Symbol.(split(
    """
    JuliaValue JuliaSymbol JuliaError Objective
    project_to_load
    check weigh maybe_reclaim checks_automatically govern reclaim is_out_of_memory holders
    report LeakCheck leak_complaint
    new_engine engine_parts engine_vectors share_guard before_write twin_of front_of close_engine sync metrics
    Batch new_batches differentiate evaluate hvp Replay replay_evaluate replay_hvp
    differentiate_flat
    staged_lists fetch_staged write_staged store_state outlines store_resident
    note_progress reserve_state check_room back_up
    outline new_block tensor_of on_host copy_into draw_into reduce_into multiply_into
    run_kernel reduce_kernel
    Runner weight_names module_weights module_buffers is_training load_weights run_forward run_backward
    """,
))

"What the files in `python/` define. They ship with this package, so exchange needs no Python half."
const HELPERS = Dict(
    Symbol(name) => file
    for (file, names) in (
        "adopt" => "adopt lacking",
        "exceptions" =>
            "Refusal describe clear_frames caller KeyboardInterrupt passed_through_julia",
        "exchange" =>
            "NONE_IS_NO_TENSOR offer capsule_of forbid_resizing torch_exchange_api " *
                "torch_names view_of with_graph takes_versioned import_capsule",
        "process" => "share_process write_output exit_python",
        "streams" => "julia_waits torch_waits empty_cache",
        "tombstone" => "TOMBSTONE",
        "values" => "named_tuple_class unbox_numpy_scalar number",
    )
    for name in split(names)
)

const FOUND = Dict{Symbol, PyPtr}()

"The Python object that the contract calls `name`. It is never freed."
function python(name::Symbol)
    return get!(FOUND, name) do
        haskey(HELPERS, name) && return attribute(helper_module(HELPERS[name]), name)
        connect_halves()
        call(HALF.resolve, (String(name),))
    end
end

call(name::Symbol, @nospecialize(args...)) = call(python(name), args)

"""
Call what the contract calls `name`, through the gate, and give `receive` of its result. An array with
no memory to share is copied.
"""
function ask(name::Symbol, @nospecialize(args...); receive = as_result, options...)
    return cross(; options...) do
        consume(receive, call(python(name), args, (), Outbound(true)))
    end
end

function helper_module(file::String)
    return get!(FOUND, Symbol(file, ".py")) do
        file == "exceptions" || helper_module("exceptions") # the others import it
        path = python_file(file)
        file_input = 257
        code = CPython.Py_CompileString(read(path, String), path, file_input)
        loaded = code == NULL ?
            NULL :
            CPython.PyImport_ExecCodeModule("_pybridge_$file", code)
        CPython.Py_DecRef(code)
        # Translating a Python error needs a helper, so this one cannot be translated.
        loaded == NULL || return loaded
        CPython.PyErr_Clear()
        throw(SetupError("Python could not load $path. Use Python 3.11 or later."))
    end
end

"Once the halves have met: the contract's `resolve`, and the classes that conversion looks for."
mutable struct PythonHalf
    resolve::PyPtr
    JuliaValue::PyPtr
    JuliaSymbol::PyPtr
    JuliaError::PyPtr
    Objective::PyPtr
end

const HALF = PythonHalf(NULL, NULL, NULL, NULL, NULL)

halves_connected() = HALF.resolve != NULL

"Import the Python half, check that it fits, and give it the way into Julia."
function connect_halves()
    halves_connected() || guarded(() -> with_temporaries(introduce_halves))
    return nothing
end

function introduce_halves()
    contract = import_contract()
    for name in fieldnames(PythonHalf)[2:end]
        setfield!(HALF, name, new_reference(contract.resolve(String(name))))
    end
    pyimport("pybridge._gate").connect(
        entry_points()...,
        Int(ReturnQueue.deleter()),
        CPython.field_address(FROZEN, :start),
        CPython.field_address(PYTHON, :unmarked),
    )
    HALF.resolve = new_reference(contract.resolve)
    return use_pythons_project()
end

function import_if_there(name::String)
    try
        return pyimport(name)
    catch err
        err isa PythonError && err.type == "ModuleNotFoundError" || rethrow()
        err.exception.name == name && return nothing
        check_requirements()
        rethrow()
    end
end

function import_contract()
    package, folder = import_if_there("pybridge"), pkgdir(@__MODULE__)
    if package === nothing || !hasproperty(package, :seval)
        is_clone = isfile(joinpath(dirname(folder), "pyproject.toml"))
        source = is_clone ? dirname(folder) : "/path/to/a/pybridge/clone"
        throw(SetupError(
            "this needs the Python half of pybridge. Install it with " *
                "`$(pip_install(source))`. Its distribution is pybridge-jl; the package " *
                "called pybridge on PyPI is unrelated, and must be uninstalled.",
        ))
    end
    ours, theirs = string(pkgversion(@__MODULE__)), package.__version__
    contract = ours == theirs ? import_if_there("pybridge._contract") : nothing
    names = map(list -> join(list, ' '), (JULIA_SERVES, PYTHON_SERVES))
    odd = contract === nothing ? "" : contract.differences(names...)
    contract !== nothing && isempty(odd) && return contract
    throw(SetupError(
        "the halves differ: PyBridge $ours at $folder and pybridge $theirs at " *
            "$(package.__file__)$odd. Install both from one release, for example " *
            "by `Pkg.develop` of the folder that `pybridge julia-path` prints.",
    ))
end
