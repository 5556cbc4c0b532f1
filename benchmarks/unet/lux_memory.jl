# What `lux.jl` reads: the resident size on the host, and CUDA.jl's pool on a device.

status_bytes(field) = 1024 *
    parse(Int, match(Regex(field * ":\\s*(\\d+)"), read("/proc/self/status", String))[1])

pool() = CUDA.memory_pool(CUDA.device())

"Give back what the warm-up left, forget its peak, and return the baseline."
function start_measuring()
    GC.gc()
    if !ON_HOST
        CUDA.attribute!(pool(), CUDA.MEMPOOL_ATTR_USED_MEM_HIGH, UInt64(0))
        return Int(CUDA.attribute(UInt64, pool(), CUDA.MEMPOOL_ATTR_USED_MEM_CURRENT))
    end
    Sys.islinux() || return Int(Sys.maxrss())
    ccall(:malloc_trim, Cint, (Csize_t,), 0)
    write("/proc/self/clear_refs", "5")
    return status_bytes("VmRSS")
end

function peak_bytes()
    ON_HOST || return Int(CUDA.attribute(UInt64, pool(), CUDA.MEMPOOL_ATTR_USED_MEM_HIGH))
    return Sys.islinux() ? status_bytes("VmHWM") : Int(Sys.maxrss())
end

bytes_allocated_by(f) = @static ON_HOST ? (@allocated f()) : (CUDA.@allocated f())

"The bytes of the numeric arrays that `value` holds and `shared` does not, each buffer once."
function bytes_held_by(@nospecialize(value), @nospecialize(shared))
    ours, theirs = buffers_in(value), buffers_in(shared)
    return sum(bytes for (address, bytes) in ours if !haskey(theirs, address))
end

# Plain loops: anything generic would be compiled anew for each of Zygote's many closure types.
function buffers_in(@nospecialize(root))
    found, seen, pending = Dict{UInt, Int}(), Set{UInt}(), Any[root]
    while !isempty(pending)
        value = pop!(pending)
        (isbits(value) || value isa Union{Module, Type, Symbol, String}) && continue
        ismutable(value) && objectid(value) in seen && continue
        ismutable(value) && push!(seen, objectid(value))
        if value isa DenseArray{<:Number}
            found[UInt(pointer(value))] = sizeof(value)
        elseif value isa Array
            for i in eachindex(value)
                isassigned(value, i) && push!(pending, value[i])
            end
        else
            for i in 1:nfields(value)
                isdefined(value, i) && push!(pending, getfield(value, i))
            end
        end
    end
    return found
end

"The bytes that NNlib allocates in each pass of a convolution whose outputs are already there."
function workspaces(size, channels, kernel; stride = 1)
    x = zeros(Float32, size..., first(channels), 1)
    w = zeros(Float32, kernel, kernel, kernel, channels...)
    dims = DenseConvDims(x, w; stride, padding = (kernel - 1) ÷ 2, flipkernel = true)
    y = Lux.NNlib.conv(x, w, dims)
    passes = (
        () -> conv!(y, x, w, dims),
        () -> ∇conv_filter!(w, x, y, dims),
        () -> ∇conv_data!(x, y, w, dims),
    )
    return [(pass(); @allocated pass()) for pass in passes]
end

"The workspaces of all the convolutions of `level(inputs, width, depth)`."
function level_workspaces(size, inputs, width, depth)
    of_block(inputs) = [
        workspaces(size, inputs => width, 3)
        workspaces(size, width => width, 3)
    ]
    depth == 1 && return of_block(inputs)
    inner = level_workspaces(size .÷ 2, width, 2width, depth - 1)
    return [
        of_block(inputs)
        inner
        workspaces(size, width => 2width, 2; stride = 2)
        of_block(2width)
    ]
end
