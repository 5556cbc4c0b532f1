# Each task has its own chain of scopes. A closed scope stays in the chain and is skipped, so
# that Python's generators may leave their `with` blocks in any order.

function nearest_open(scope::Scope)
    while !scope.open
        scope = scope.parent::Scope
    end
    return scope
end

current_scope() = nearest_open(task_state().scope)

function outermost_scope()
    scope = outermost = current_scope()
    while scope !== UNSCOPED
        scope.open && (outermost = scope)
        scope = scope.parent::Scope
    end
    return outermost
end

open_scope(state::TaskState = task_state()) = state.scope = Scope(nearest_open(state.scope))

"Name `value` as what leaves `scope`, and return it."
leaving(scope::Scope, value) = (scope.result = value; value)

"Release what `scope` holds, but for its result, which passes `into` another."
function close_scope(scope::Scope; into::Scope = nearest_open(scope.parent::Scope))
    scope.open = false
    isempty(scope.leases) && return scope.result = nothing
    can_enter() && return guarded(() -> (pass_result(scope, into); end_leases!(scope)))
    pass_result(scope, into)
    return foreach(end_lease!, collect(Lease, scope.leases))
end

function pass_result(scope::Scope, into::Scope)
    result, scope.result = scope.result, nothing
    result === nothing && return nothing
    return foreach(reachable_leases(result)) do lease
        lease.scope === scope && move!(lease, into)
    end
end

function end_leases!(scope::Scope)
    # A release runs Python code, which may release other members.
    while !isempty(scope.leases)
        lease = last(scope.leases)
        lease.made === nothing ? settle!(lease) : end_lease!(lease)
    end
    return nothing
end

"The end of a user's scope. Inlined, since a call is a place where Ctrl-C could skip it."
@inline exit_scope(scope::Scope) = (disable_sigint(() -> close_scope(scope)); after_scope())

function after_scope()
    # A scope may be the only use of the bridge in a PythonCall script.
    join_offered_python()
    can_enter() && guarded(() -> (drain!(); pulse(AT_SCOPE_EXIT)))
    return nothing
end

"Run `f()` in a scope of the bridge's own, which nothing leaves."
function with_temporaries(f)
    scope = open_scope()
    try
        return f()
    finally
        disable_sigint(() -> close_scope(scope))
    end
end

function scoped(body, opening = :($open_scope()))
    scope = gensym(:scope)
    # No `let`, inside which the REPL would take an assignment to a global for a new local.
    return quote
        local $scope = $opening
        try
            $leaving($scope, $(mark_returns(body, scope)))
        finally
            $exit_scope($scope)
        end
    end
end

issignature(ex) = Meta.isexpr(ex, :call) ||
    Meta.isexpr(ex, (:where, :(::))) && issignature(ex.args[1])

isdefinition(ex) = Meta.isexpr(ex, (:function, :->), 2) ||
    Meta.isexpr(ex, :(=)) && issignature(ex.args[1])

"Make each `return` that jumps out of `ex` tell `scope` its value."
function mark_returns(ex, scope::Symbol)
    (ex isa Expr && !isdefinition(ex) && ex.head !== :quote) || return ex
    args = Any[mark_returns(arg, scope) for arg in ex.args]
    ex.head === :return && return Expr(:return, Expr(:call, leaving, scope, args...))
    return Expr(ex.head, args...)
end

"""
    @scope expr
    @scope for ... end
    @scope while ... end
    @scope function ... end

Run `expr`, and then release every handle and `Object` that was made meanwhile, even if `expr`
throws. That includes those made in the functions that it calls. Those in the value of `expr`, or in
a `return`, pass to the enclosing scope, and those given to [`keep`](@ref) leave all scopes.

A loop gets a scope for each iteration, which includes the item if that comes from an `Object`. A
function gets one for each call.

When a scope ends, [`PyBridge.maybe_reclaim`](@ref) runs. A scope belongs to its task, and never
releases a PythonCall `Py`.
"""
macro scope(ex)
    if Meta.isexpr(ex, :for)
        return esc(scoped_for(ex.args...))
    elseif Meta.isexpr(ex, :while)
        head, body = ex.args
        return esc(Expr(ex.head, head, scoped(Expr(:block, body, nothing))))
    elseif isdefinition(ex) || Meta.isexpr(ex, :(=))
        head, body = ex.args
        return esc(Expr(ex.head, head, scoped(body)))
    end
    return esc(scoped(ex))
end

"""
    scope(f)

Call `f()` in a scope, and return its result. This is [`@scope`](@ref) for a `do` block.
"""
function scope(f)
    inner = open_scope()
    try
        return leaving(inner, f())
    finally
        exit_scope(inner)
    end
end

"""
    keep(x) -> x

Take the handles and `Object`s in `x` out of their scopes. They last until [`release!`](@ref), or
until Julia collects them.
"""
function keep(@nospecialize(x))
    leases = reachable_leases(x)
    foreach(check_live, leases)
    isempty(leases) || guarded(() -> foreach(lease -> move!(lease, UNSCOPED), leases))
    return x
end

"""
    release!(x)

Let go of `x` now, without waiting for the collector. `x` is a handle, a `TorchArray`, an `Object`,
an `Objective`, an `Operator`, a PythonCall or PyCall object, or a tuple, an array or a dict of
those. Later use of them, or of any view or reshape of them, throws. Releasing twice does nothing.

A handle or an `Object` may be released on a thread that cannot call Python. Its memory then goes
back at PyBridge's next call into Python.
"""
function release!(@nospecialize(x))
    # Not in just any struct: one such as `PyArray` keeps a bare pointer beside its `Py`.
    foreach(release!, reachable(isreleasable, x; inside = iscontainer))
    return foreach(end_lease!, reachable_leases(x))
end

"Whether `x` has a `release!` method of its own. Extensions add their package's wrappers."
isreleasable(@nospecialize(x)) = false

"""
    PyBridge.stats() -> NamedTuple

Count the tensors that Julia holds (`borrowed`, `borrowed_bytes`), the Julia arrays that Python
holds (`lent`, `lent_bytes`), and the Julia collections that PyBridge has asked for
(`minor_collections`, `full_collections`). It does not start Python.
"""
function stats()
    can_enter() && guarded(drain!)
    (; borrowed, borrowed_bytes, lent, lent_bytes, minor_collections, full_collections) = LEDGER
    return (; borrowed, borrowed_bytes, lent, lent_bytes, minor_collections, full_collections)
end
