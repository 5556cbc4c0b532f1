# Half-precision and compact tensors, which a rule reads and writes as Float32.
#
# On the host a rule gets a Float32 copy, and the weights are rounded once, after it returns. To give
# the same result, the first write here moves the array to a Float32 storage. As a rule that storage is
# written and read in one kernel, and so is never allocated. A compact array moves at its first use of any
# kind, since a kernel can load and store it only whole. See `pybridge/_kernels/compact.py`.

"Make writes to `a` and its views keep all of Float32's bits, until `write_back!` or `discard!`."
function keep_wide!(a::TorchArray)
    is_narrow = storage_of(a).itemsize < sizeof(eltype(a)) && !isempty(a)
    is_narrow && (a.ref.narrow = Operand(a))
    return a
end

has_copy(ref::StorageRef) = ref.narrow !== nothing && ref.narrow.storage !== ref.storage

function wide_operand(ref::StorageRef)
    return Operand(ref.storage, Float32, 0, ref.narrow.size, ref.narrow.strides)
end

function copy_on_write!(ref::StorageRef)
    narrow = ref.narrow
    (narrow === nothing || has_copy(ref)) && return nothing
    check_live(narrow.storage)
    length = 1 + sum((narrow.size .- 1) .* narrow.strides)
    (; place, owner) = narrow.storage
    ref.storage = Storage(; place, owner, itemsize = 4, dtype = "float32", length)
    return postpone_copy!(wide_operand(ref), narrow)
end

function postpone_copy!(target::Operand, source::Operand)
    load = input(:load, source.eltype, source)
    return postponing(; is_update = false) do backlog
        postpone!(backlog, target, converted(load, target.eltype), [load])
    end
end

"Round what was written to `a` into its tensor."
function write_back!(a::TorchArray)
    has_copy(a.ref) && copy_early!(prepare_write(a.ref.narrow), wide_operand(a.ref))
    return nothing
end

"The last kernel that uses `source`, if it still waits and could write it to `target` too."
function kernel_for(backlog::Backlog, target::Operand, source::Operand)
    number = source.storage.last_kernel
    found = searchsorted(backlog.queue, (; number); by = entry -> entry.number)
    kernel = isempty(found) ? nothing : backlog.queue[first(found)]
    is_free = kernel isa Kernel && target.storage.last_kernel <= number
    return is_free && can_join(kernel, target, [source]) ? kernel : nothing
end

"Copy in the kernel that last used `source`, which then need not outlast it."
function copy_early!(target::Operand, source::Operand)
    backlog = own_backlog()
    kernel = @something kernel_for(backlog, target, source) return postpone_copy!(
        target,
        source,
    )
    load = input(:load, source.eltype, source)
    return join_kernel!(backlog, kernel, target, converted(load, target.eltype), [load])
end

"""
As `copy_early!`, to a `target` of zeros. If `source` began as zeros too, and one kernel at most has used
it, that reads `target` in its place. So a first step has no more of its state in Float32 than later ones.
"""
function copy_into_zeros!(target::Operand, source::Operand)
    (; storage) = source
    is_zero = storage.tensor === nothing &&
        storage.initial === 0.0 &&
        source.eltype === Float32
    is_zero && storage.uses == 0 && return nothing
    kernel = is_zero && storage.uses == 1 ?
        kernel_for(own_backlog(), target, source) :
        nothing
    if kernel !== nothing && !any(pair -> clashes(first(pair), source), kernel.loads)
        map!(kernel.loads, kernel.loads) do (a, load)
            a.storage === storage || return a => load
            return target => (load.known = input(:load, Float32, target))
        end
        storage.needed = false
    end
    return copy_early!(target, source)
end

"Let go of the Float32 storage of `a`, if it has one."
discard!(a::TorchArray) = (has_copy(a.ref) && drop!(storage_of(a)); nothing)

"The nearest bfloat16, a type that Julia lacks unless a package is loaded."
function round_to_bfloat16(x::Float32)
    bits = reinterpret(UInt32, x)
    nearest = (bits + 0x7fff + (bits >> 16) & 0x01) & 0xffff0000
    return isnan(x) ? x : reinterpret(Float32, nearest)
end

round_to_bfloat16(x::Traced{Float32}) = record(:round_to_bfloat16, Float32, x)
