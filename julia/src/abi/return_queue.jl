# fatou-ignore-file discouraged-function: this file owns a C ABI

"""
The queue on which Python gives back what Julia lent.

A consumer may call a deleter on any thread, without the GIL, during a collection, in a forked
child or at shutdown. A `@cfunction` enters Julia's runtime and crashes in several of those
places. So the deleter is a few instructions of LLVM IR that push the block onto a lock-free
list, and the gate takes the list later.

A block's second word (DLPack's `manager_ctx`) holds the address of the list's head while the
block is out, and the next block once it is back.
"""
module ReturnQueue

const HEAD = Ref(Ptr{UInt}(0))
const DELETER = Ref(C_NULL)
const BODY_DELETER = Ref(C_NULL)

const DELETER_IR = """
define internal void @pybridge_return_block(i64* %block) {
start:
  %link = getelementptr i64, i64* %block, i64 1
  %head_address = load i64, i64* %link, align 8
  %head = inttoptr i64 %head_address to i64*
  %self = ptrtoint i64* %block to i64
  br label %attempt
attempt:
  %first = load atomic i64, i64* %head monotonic, align 8
  store i64 %first, i64* %link, align 8
  %outcome = cmpxchg i64* %head, i64 %first, i64 %self release monotonic
  %pushed = extractvalue { i64, i1 } %outcome, 1
  br i1 %pushed, label %done, label %attempt
done:
  ret void
}

define internal void @pybridge_return_body(i64* %body) {
  %block = getelementptr i64, i64* %body, i64 -2
  call void @pybridge_return_block(i64* %block)
  ret void
}

define i64 @pybridge_deleter_address(i64 %of_body) {
  %block = ptrtoint void (i64*)* @pybridge_return_block to i64
  %body = ptrtoint void (i64*)* @pybridge_return_body to i64
  %is_block = icmp eq i64 %of_body, 0
  %address = select i1 %is_block, i64 %block, i64 %body
  ret i64 %address
}
"""

@noinline function deleter_address(of_body::UInt64)
    return Base.llvmcall(
        (DELETER_IR, "pybridge_deleter_address"),
        UInt64,
        Tuple{UInt64},
        of_body,
    )
end

function __init__()
    HEAD[] = Libc.calloc(1, sizeof(UInt)) # never freed: deleters outlive Julia
    DELETER[] = Ptr{Cvoid}(deleter_address(UInt64(0)))
    BODY_DELETER[] = Ptr{Cvoid}(deleter_address(UInt64(1)))
    return nothing
end

"The C function that returns a block."
deleter() = DELETER[]

"What follows a block's first two words, for a structure that has another use for its own."
body(block::Ptr{Cvoid}) = block + 2 * sizeof(UInt)

"The C function that returns a block, given its `body`."
body_deleter() = BODY_DELETER[]

give_back(block::Ptr{Cvoid}) = ccall(deleter(), Cvoid, (Ptr{Cvoid},), block)

"What a block's second word must hold when it goes out."
context() = Ptr{Cvoid}(HEAD[])

const PREFIX = 16 # before each block, for its owner's address; it keeps `malloc`'s alignment

"A block of `nbytes`, or of two words at least. The caller roots the mutable `owner`."
function new_block(owner, nbytes::Int)
    start = Libc.malloc(PREFIX + max(nbytes, 2 * sizeof(UInt)))
    start == C_NULL && throw(OutOfMemoryError())
    unsafe_store!(Ptr{Ptr{Cvoid}}(start), pointer_from_objref(owner))
    unsafe_store!(Ptr{Ptr{Cvoid}}(start + PREFIX), context(), 2)
    return start + PREFIX
end

owner(block::Ptr{Cvoid}) = unsafe_pointer_to_objref(unsafe_load(Ptr{Ptr{Cvoid}}(
    block - PREFIX,
)))
free(block::Ptr{Cvoid}) = Libc.free(block - PREFIX)

"Call `f(block)` for each block that has come back, and empty the queue. `f` may free it."
function drain(f)
    unsafe_load(HEAD[], :monotonic) == 0 && return nothing
    return foreach_block(f, unsafe_swap!(HEAD[], UInt(0), :acquire_release))
end

"Call `f(block)` for each block that has come back, and leave it queued."
peek(f) = foreach_block(f, unsafe_load(HEAD[], :acquire))

function foreach_block(f, first::UInt)
    block = Ptr{Cvoid}(first)
    while block != C_NULL
        next = unsafe_load(Ptr{Ptr{Cvoid}}(block), 2)
        f(block)
        block = next
    end
    return nothing
end

end
