# Traced values as the text and the inputs that `pybridge/_kernels/programs.py` runs.

"A line for each value, and the inputs."
Base.@kwdef mutable struct Program
    const text::Vector{UInt8} = sizehint!(UInt8[], 512)
    const operands::Vector{Operand} = Operand[]
    const scalars::Vector{Any} = Any[]
    const mark::RefValue{Nothing} = Ref(nothing) # on the nodes that it has lines for
    lines::Int = 0
end

const DTYPE_NAMES = IdDict{DataType, String}()

function torch_dtype(@nospecialize(T::DataType))
    known = get(DTYPE_NAMES, T, "")
    return isempty(known) ? (DTYPE_NAMES[T] = DLPack.name(DLPack.dtype_of(T))) : known
end

widest(@nospecialize(x)) = x isa AbstractFloat ? Float64(x) : x

function position!(program::Program, a::Operand)
    found = findfirst(b -> coincides(a, b), program.operands)
    return @something(found, length(push!(program.operands, a))) - 1
end

function write_line!(program::Program, op::Symbol, dtype::String, args)
    text = push!(append!(program.text, codeunits(String(op))), UInt8(' '))
    append!(text, codeunits(dtype))
    for arg in args
        append!(push!(text, UInt8(' ')), codeunits(string(arg)))
    end
    push!(text, UInt8('\n'))
    return (program.lines += 1) - 1
end

"The number of the line that computes `node`, which is added if need be."
function line!(program::Program, node::Node)::Int
    node.known === nothing || return line!(program, node.known)
    node.mark === program.mark && return node.line
    (; op, value), dtype = node, torch_dtype(node.type)
    node.line = if value isa Operand
        write_line!(program, op, dtype, position!(program, value))
    elseif op === :scalar
        write_line!(program, op, dtype, length(push!(program.scalars, widest(value))) - 1)
    else
        write_line!(program, op, dtype, Int[line!(program, arg) for arg in node.args])
    end
    node.mark = program.mark
    return node.line
end

"The shape of the loop, and each operand's tensor, strides and offset. Inside the gate only."
function loop_of(program::Program)
    size, strides = merged_axes(program.operands)
    loop = Any[Tuple(size)]
    for (a, steps) in zip(program.operands, strides)
        push!(
            loop,
            allocate!(a.storage).object,
            steps == [1] ? nothing : Tuple(steps),
            a.offset,
        )
    end
    return loop
end
