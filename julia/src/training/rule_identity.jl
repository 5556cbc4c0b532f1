# Telling one rule from another in a checkpoint, in any process and on any version of Julia.

"""
A function that a module defines is known by its name, so it may be edited between runs. Any other
has no name that lasts, and is known by the functions that it captures and calls. Its numbers, its
variables and its layout may change. Stored checkpoints hold this text.
"""
function rule_identity(@nospecialize(rule))
    rule isa Function || return String(nameof(typeof(rule)))
    has_lasting_name(rule) && return String(nameof(rule))
    names = String[]
    note_calls!(names, typeof(rule), Set{Any}())
    note_captures!(names, rule)
    return "an anonymous function that uses $(join(sort!(names), ' '))"
end

is_made_up(name::Symbol) = startswith(String(name), '#')

function has_lasting_name(@nospecialize(f))
    home, name = parentmodule(typeof(f)), nameof(f)
    return !is_made_up(name) && isdefined(home, name) && getglobal(home, name) === f
end

function note_captures!(names::Vector{String}, @nospecialize(f))
    for i in 1:nfields(f)
        value = getfield(f, i)
        value isa Function || continue
        has_lasting_name(value) && (push!(names, String(nameof(value))); continue)
        note_calls!(names, typeof(value), Set{Any}())
        note_captures!(names, value)
    end
    return nothing
end

"Add each use of a function's name in the methods of the function type `F`, and of those inside them."
function note_calls!(names::Vector{String}, @nospecialize(F), seen::Set{Any})
    F in seen && return nothing
    push!(seen, F)
    for (; method) in _methods_by_ftype(Tuple{F, Vararg{Any}}, -1, get_world_counter())
        isdefined(method, :source) && Base.moduleroot(method.module) !== Base || continue
        for global_name in globals_in(uncompressed_ast(method).code)
            (; mod, name) = global_name
            # What lowering and macros add is from Base or Core. `deserialize` moves closures.
            is_own = is_made_up(name) ?
                Base.moduleroot(mod) !== Base :
                mod === method.module
            is_own && isdefined(mod, name) || continue
            value = getglobal(mod, name)
            if is_made_up(name)
                value isa Function && note_calls!(names, typeof(value), seen)
                value isa Type && value <: Function && note_calls!(names, value, seen)
            elseif value isa Function
                push!(names, String(name))
            end
        end
    end
    return nothing
end

globals_in(@nospecialize(x)) = x isa GlobalRef ? [x] : GlobalRef[]
globals_in(x::Expr) = globals_in(x.args)
globals_in(code::Vector{Any}) = mapreduce(globals_in, append!, code; init = GlobalRef[])
