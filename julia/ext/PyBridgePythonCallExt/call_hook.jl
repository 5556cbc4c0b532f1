# The only code that relies on PythonCall's internals.
#
# PythonCall reaches CPython through the function pointers in `PythonCall.C.POINTERS`. Each that may
# wait for the GIL is replaced by a wrapper that reports Julia's writes first, and lets other threads
# collect meanwhile. So is `Py_IncRef`, the only one on juliacall's way back to Python. Under `govern!`,
# those that can allocate also run the pressure check first. torch's module hooks would miss
# functional code and break `torch.compile`, and a watchdog thread would miss loops that stay in C.
# Under `nogil`, every wrapper takes the GIL back for its call, which would otherwise crash.

may_wait((name, _)) = name === :Py_IncRef || !PyBridge.CPython.keeps_gil(name)
needs_gil((name, _)) = !occursin(
    r"GILState|Thread|IsSubtype|^Py_(?!(Inc|Dec)Ref)",
    String(name),
)

# A PythonCall without the table still loads, and fails the self-test.
const HAS_TABLE = all(name -> isdefined(PythonCall.C, name), (:CAPI_FUNC_SIGS, :POINTERS))
const SIGNATURES = HAS_TABLE ?
    sort!(
        filter(x -> may_wait(x) || needs_gil(x), collect(PythonCall.C.CAPI_FUNC_SIGS));
        by = first,
    ) :
    []
const ORIGINALS = fill(C_NULL, length(SIGNATURES))
const ALLOCATING = r"^PyObject_(Call|GetItem)|^PyIter_Next|^PyNumber_(?!InPlace|Long|Float|Index)"
const HOOKED_CALLS = Ref(0)

function before_python()
    PyBridge.in_finalizer() && return nothing
    PyBridge.has_writes() && !PyBridge.can_enter() && return nothing
    return PyBridge.before_python()
end

has_lent_gil() = !PyBridge.has_gil() && PyBridge.can_enter()

let marking = Expr(:block), checking = Expr(:block)
    for (index, signature) in enumerate(SIGNATURES)
        name, (types, result) = signature
        args = [Symbol(:arg, i) for i in eachindex(types)]
        marked, checked = Symbol(:marked_, name), Symbol(:checked_, name)
        install(f) = :(
            PythonCall.C.POINTERS.$name = @cfunction($f, $result, ($(types...),))
        )
        original = :(ccall(ORIGINALS[$index], $result, ($(types...),), $(args...)))
        @eval function $marked($(args...))
            if $(needs_gil(signature)) && has_lent_gil()
                return PyBridge.guarded(() -> $marked($(args...)))::$result
            end
            $(may_wait(signature)) || return $original
            $(occursin(r"Err_|GILState|Thread", String(name))) || before_python()
            return PyBridge.Runtime.@outside $original
        end
        push!(marking.args, install(marked))
        occursin(ALLOCATING, String(name)) || continue
        operation = startswith(String(name), "PyObject_Call") ? 0 : index
        @eval function $checked($(args...))
            HOOKED_CALLS[] += 1
            return PyBridge.weighed(() -> $marked($(args...)), PyPtr(arg1), $operation)
        end
        push!(checking.args, install(checked))
    end
    @eval remove_hook() = $marking
    @eval install_hook() = $checking
end

function mark_calls()
    map!(entry -> getfield(PythonCall.C.POINTERS, first(entry)), ORIGINALS, SIGNATURES)
    return remove_hook()
end

function hook_works()
    before = HOOKED_CALLS[]
    answer = PythonCall.pybuiltins.abs(-2) + 1
    return HOOKED_CALLS[] - before >= 2 && PythonCall.pyconvert(Int, answer) == 3
end

"Install or remove the hook, and return whether it is in place."
function set_hook(enabled::Bool; install = install_hook)
    enabled || (remove_hook(); return false)
    disable_sigint(install)
    hook_works() && return true
    remove_hook()
    @warn "govern! cannot check the calls of PythonCall $(pkgversion(PythonCall)): a trial " *
        "call went past it. Put `@scope` before your loop instead."
    return false
end

"Up to 0.9.32, PythonCall reuses the wrappers that it has deleted, and an old one outlasts minor collections."
function forget_spare_wrappers()
    isdefined(PythonCall.Core, :PYNULL_CACHE) && empty!(PythonCall.Core.PYNULL_CACHE)
    return nothing
end
