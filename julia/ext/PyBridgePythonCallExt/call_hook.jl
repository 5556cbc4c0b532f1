# `govern!`'s trigger, and the only code that relies on PythonCall's internals.
#
# PythonCall reaches CPython through the function pointers in `PythonCall.C.POINTERS`. The hook
# replaces those that can allocate with wrappers that run the pressure check first. Julia calls
# the wrappers directly, so no Python frame lies between a collection and the user's code. torch's
# module hooks would miss functional code and break `torch.compile`, and a watchdog thread would
# miss loops that stay in C.

const TESTED_VERSIONS = (v"0.9.37",)

const OPERATORS = (:Add, :Subtract, :Multiply, :MatrixMultiply, :TrueDivide, :FloorDivide)

# name => how many objects it takes; each returns an object
const HOOKED = (
    :PyObject_Call => 3,
    :PyObject_CallObject => 2,
    :PyObject_GetItem => 2,
    :PyIter_Next => 1,
    :PyNumber_Negative => 1,
    :PyNumber_Positive => 1,
    :PyNumber_Absolute => 1,
    :PyNumber_Invert => 1,
    :PyNumber_Power => 3,
    (Symbol(:PyNumber_, op) => 2 for op in (OPERATORS..., :Remainder, :And, :Or, :Xor))...
)

const ORIGINALS = fill(C_NULL, length(HOOKED))
const HOOKED_CALLS = Ref(0)

@inline function before_call()
    HOOKED_CALLS[] += 1
    PyBridge.on_owner_thread() && PyBridge.pulse(PyBridge.AT_CALL)
    return nothing
end

for (index, (name, arity)) in enumerate(HOOKED)
    wrapper = Symbol(:checked_, name)
    args = [Symbol(:arg, i) for i in 1:arity]
    types = Expr(:tuple, fill(PyPtr, arity)...)
    @eval function $wrapper($(args...))
        before_call()
        return ccall(ORIGINALS[$index], PyPtr, $types, $(args...))
    end
    @eval wrapper_address(::Val{$index}) = @cfunction($wrapper, PyPtr, $types)
end

ishooked() = first(ORIGINALS) != C_NULL

function install_hook()
    table = PythonCall.C.POINTERS
    for (index, (name, _)) in enumerate(HOOKED)
        ORIGINALS[index] = getfield(table, name)
        setfield!(table, name, wrapper_address(Val(index)))
    end
    return nothing
end

function remove_hook()
    for (index, (name, _)) in enumerate(HOOKED)
        ORIGINALS[index] == C_NULL ||
            setfield!(PythonCall.C.POINTERS, name, ORIGINALS[index])
    end
    fill!(ORIGINALS, C_NULL)
    return nothing
end

function hook_works()
    before = HOOKED_CALLS[]
    answer = PythonCall.pybuiltins.abs(-2) + 1
    return HOOKED_CALLS[] - before >= 2 && PythonCall.pyconvert(Int, answer) == 3
end

"Install or remove the hook, and return whether it is in place."
function set_hook(enabled::Bool; version::VersionNumber = pkgversion(PythonCall))
    enabled || (remove_hook(); return false)
    ishooked() && return true
    if version in TESTED_VERSIONS
        disable_sigint(install_hook)
        hook_works() && return true
        remove_hook()
    end
    @warn "govern! cannot check the calls of PythonCall $version; it is known to work with " *
        "$(join(TESTED_VERSIONS, ", ")). Put `@scope` before your loop instead."
    return false
end
