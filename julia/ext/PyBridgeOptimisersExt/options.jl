# A rule's fields as the options of torch's groups, through any chains and wrappers around it.

const TORCH_NAMES = Dict(
    :eta => "lr",
    :beta => "betas",
    :epsilon => "eps",
    :lambda => "weight_decay",
)

option_name(::AbstractRule, field::Symbol) = get(TORCH_NAMES, field, String(field))

function option_name(::Union{Optimisers.Momentum, Optimisers.Nesterov}, field::Symbol)
    return field === :rho ? "momentum" : get(TORCH_NAMES, field, String(field))
end

# These run at every step, and dispatch is much faster than `isa` with such types.
is_plain(_) = false
is_plain(::Union{Real, Tuple{Real, Vararg{Real}}}) = true
holds_rules(_) = false
holds_rules(::Union{AbstractRule, Vector{<:AbstractRule}}) = true
holds_rules(::Tuple{AbstractRule, Vararg{AbstractRule}}) = true

function fields_of(wanted::F, rule::R) where {F, R}
    fields = ntuple(i -> fieldname(R, i) => getfield(rule, i), Val(fieldcount(R)))
    return filter(field -> wanted(last(field)), fields)
end

plain_fields(rule) = fields_of(is_plain, rule)
inner_fields(rule) = fields_of(holds_rules, rule)
inner_depth(rule, depth::Int) = rule isa OptimiserChain ? depth : depth + 1

"`rule` and each rule inside it, in order, with the number of wrappers around it. A chain is none."
function members(rule::AbstractRule, depth::Int = 0, found = Pair{AbstractRule, Int}[])
    push!(found, rule => depth)
    for (_, held) in inner_fields(rule), inner in (held isa AbstractRule ? (held,) : held)
        members(inner, inner_depth(rule, depth), found)
    end
    return found
end

"""
The `(value, depth)` of each option. It is the outermost field of that name, so a wrapper's own comes
first. One that the members of a chain disagree on is no option: setting it would set them all.
"""
function settings(rule::AbstractRule)
    found, disputed = Dict{String, Tuple{Any, Int}}(), String[]
    for (member, depth) in sort!(members(rule); by = last)
        for (field, value) in plain_fields(member)
            name = option_name(member, field)
            known, its_depth = get!(found, name, (value, depth))
            its_depth == depth &&
                !isequal(known, value) &&
                known != value &&
                push!(disputed, name)
        end
    end
    return foldl(delete!, disputed; init = found)
end

function PyBridge.own_options(rule::AbstractRule)
    return Dict{String, Any}(
        name => PyBridge.plain_number(value)
        for (name, (value, _)) in settings(rule)
    )
end

PyBridge.option_names(rule::AbstractRule) = collect(keys(settings(rule)))

function adjusted(rule::AbstractRule, options::Dict, known = settings(rule), depth::Int = 0)
    changes = Pair{Symbol, Any}[]
    for (field, value) in plain_fields(rule)
        name = option_name(rule, field)
        haskey(options, name) && last(known[name]) == depth || continue
        wanted = value isa Tuple ? Tuple(options[name]) : options[name]
        wanted == PyBridge.plain_number(value) ||
            push!(changes, field => like(value, wanted))
    end
    outer = isempty(changes) ? rule : Optimisers.adjust(rule; changes...)
    adjust(inner) = adjusted(inner, options, known, inner_depth(rule, depth))
    for (field, held) in inner_fields(outer)
        new = held isa AbstractRule ? adjust(held) : map(adjust, held)
        new == held || (outer = rewrapped(outer, field, new))
    end
    return outer
end

# Not by the wrapper's own `adjust`, which may pass every keyword on to the rules inside.
function rewrapped(rule::R, field::Symbol, new) where {R <: AbstractRule}
    values = map(name -> name === field ? new : getfield(rule, name), fieldnames(R))
    # A parameter of the type that no field shows is kept where it can be.
    new isa fieldtype(R, field) && applicable(R, values...) && return R(values...)
    return invoke(Optimisers.adjust, Tuple{AbstractRule}, rule; field => new)
end

rewrapped(::OptimiserChain, ::Symbol, rules) = OptimiserChain(rules...)

function rewrapped(::Optimisers.MixedPrecision{T}, ::Symbol, rule) where {T}
    return Optimisers.MixedPrecision(T, rule)
end
