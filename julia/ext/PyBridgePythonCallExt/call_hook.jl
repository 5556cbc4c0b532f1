# The only code that relies on PythonCall's internals.
#
# PythonCall reaches CPython through the function pointers in `PythonCall.C.POINTERS`. Each that may
# wait for the GIL is replaced by a wrapper that lets other threads collect meanwhile. Under `govern!`,
# those that can allocate also run the pressure check first. torch's module hooks would miss
# functional code and break `torch.compile`, and a watchdog thread would miss loops that stay in C.

const TESTED_VERSIONS = (v"0.9.37",)

may_wait(entry) = !PyBridge.CPython.keeps_gil(first(entry))

const SIGNATURES = sort!(filter(may_wait, collect(PythonCall.C.CAPI_FUNC_SIGS)); by = first)
const ORIGINALS = fill(C_NULL, length(SIGNATURES))
const ALLOCATING = r"^PyObject_(Call|GetItem)|^PyIter_Next|^PyNumber_(?!InPlace|Long|Float|Index)"
const HOOKED_CALLS = Ref(0)

function before_call()
    HOOKED_CALLS[] += 1
    time_ns() < PyBridge.AT_CALL.due ||
        !PyBridge.can_enter() ||
        PyBridge.guarded(() -> PyBridge.pulse(PyBridge.AT_CALL))
    return nothing
end

let marking = Expr(:block), checking = Expr(:block)
    for (index, (name, (types, result))) in enumerate(SIGNATURES)
        args = [Symbol(:arg, i) for i in eachindex(types)]
        marked, checked = Symbol(:marked_, name), Symbol(:checked_, name)
        install(f) = :(
            PythonCall.C.POINTERS.$name = @cfunction($f, $result, ($(types...),))
        )
        @eval $marked($(args...)) = PyBridge.Runtime.@outside ccall(
            ORIGINALS[$index],
            $result,
            ($(types...),),
            $(args...),
        )
        push!(marking.args, install(marked))
        occursin(ALLOCATING, String(name)) || continue
        @eval $checked($(args...)) = (before_call(); $marked($(args...)))
        push!(checking.args, install(checked))
    end
    @eval remove_hook() = $marking
    @eval install_hook() = $checking
end

function mark_calls()
    PyBridge.isprecompiling() && return nothing
    map!(entry -> getfield(PythonCall.C.POINTERS, first(entry)), ORIGINALS, SIGNATURES)
    return remove_hook()
end

function hook_works()
    before = HOOKED_CALLS[]
    answer = PythonCall.pybuiltins.abs(-2) + 1
    return HOOKED_CALLS[] - before >= 2 && PythonCall.pyconvert(Int, answer) == 3
end

"Install or remove the hook, and return whether it is in place."
function set_hook(enabled::Bool; version::VersionNumber = pkgversion(PythonCall))
    enabled || (remove_hook(); return false)
    if version in TESTED_VERSIONS
        disable_sigint(install_hook)
        hook_works() && return true
        remove_hook()
    end
    @warn "govern! cannot check the calls of PythonCall $version; it is known to work with " *
        "$(join(TESTED_VERSIONS, ", ")). Put `@scope` before your loop instead."
    return false
end
