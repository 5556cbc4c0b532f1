# Traced values as the text and the inputs that `pybridge/_kernels/programs.py` runs.

"An operation, its type (`Nothing` if it has no value), and up to three numbers. The rest are -1."
struct Line
    op::Symbol
    type::DataType
    args::NTuple{3, Int}
end

"A line for each value, and the inputs."
Base.@kwdef mutable struct Program
    const lines::Vector{Line} = sizehint!(Line[], 48)
    const operands::Vector{Operand} = Operand[]
    const scalars::Vector{Any} = sizehint!(Any[], 16)
    const mark::RefValue{Nothing} = Ref(nothing) # on the nodes that it has lines for
end

const DTYPE_NAMES = IdDict{DataType, String}()

function torch_dtype(@nospecialize(T::DataType))
    known = get(DTYPE_NAMES, T, "")
    return isempty(known) ? (DTYPE_NAMES[T] = DLPack.name(DLPack.dtype_of(T))) : known
end

widest(@nospecialize(x)) = x isa Float64 || !(x isa AbstractFloat) ? x : Float64(x)

function position!(program::Program, a::Operand)
    found = findfirst(b -> coincides(a, b), program.operands)
    return @something(found, length(push!(program.operands, a))) - 1
end

function write_line!(program::Program, op::Symbol, T::DataType, a::Int, b = -1, c = -1)
    return length(push!(program.lines, Line(op, T, (a, b, c)))) - 1
end

"The number of the line that computes `node`, which is added if need be."
function line!(program::Program, node::Node)::Int
    known = node.known
    known === nothing || return line!(program, known)
    node.mark === program.mark && return node.line
    (; op, type, value) = node
    node.line = if value isa Operand
        write_line!(program, op, type, position!(program, value))
    elseif op === :scalar
        write_line!(program, op, type, length(push!(program.scalars, widest(value))) - 1)
    else
        line(arg) = arg === nothing ? -1 : line!(program, arg)
        write_line!(program, op, type, line(node.a), line(node.b), line(node.c))
    end
    node.mark = program.mark
    return node.line
end

"The program whose result is the value of `node`."
function program_giving(node::Node, program::Program = Program())
    write_line!(program, :give, Nothing, line!(program, node))
    return program
end

function text_of(program::Program)
    text = IOBuffer()
    for (; op, type, args) in program.lines
        print(text, op, ' ', type === Nothing ? "-" : torch_dtype(type))
        foreach(arg -> arg < 0 || print(text, ' ', arg), args)
        println(text)
    end
    return String(take!(text))
end

"""
The shape of the loop, and each operand's tensor, strides and offset. If the loop is flat, its length
and each operand's tensor and offset. Inside the gate only.
"""
function loop_of(program::Program)
    (; operands) = program
    size, strides = merged_axes(operands)
    is_flat = length(size) == 1 && all(==(1) ∘ only, strides)
    loop = Any[is_flat ? only(size) : Tuple(size)]
    for (a, steps) in zip(operands, strides)
        push!(loop, allocate!(a.storage).object)
        is_flat || push!(loop, Tuple(steps))
        push!(loop, a.offset)
    end
    return loop
end
