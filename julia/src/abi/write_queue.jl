# fatou-ignore-file discouraged-function: this file owns a C ABI

"""
The queue of the leases through which Julia has written, to which `setindex!` adds from any thread.

A store or an ordinary call in `setindex!` would keep a loop from being vectorised, which makes it ten
to thirty times slower. So LLVM is told that this call has no effect, and moves it out of the loop. That
is sound because a second call does nothing, and the call cannot move past whatever empties the queue:
it is given the link's value, which such code may change. It must not enter Julia's runtime, hence the IR.

A link is a word in the lease. It is 0 while the lease is not queued, and else the next link's address.
"""
module WriteQueue

const LAST = UInt(1) # in place of an address, and in a link that is never to be queued
const HEAD = Ref(LAST)
const PUSH = Ref(UInt(0))

const PUSH_IR = """
define internal i8 @pybridge_push_link(i64* %link, i64* %head, i64 %value) {
start:
  %old = load atomic i64, i64* %link monotonic, align 8
  %is_free = icmp eq i64 %old, 0
  br i1 %is_free, label %claim, label %done
claim:
  %claimed = cmpxchg i64* %link, i64 0, i64 1 acquire monotonic
  %is_ours = extractvalue { i64, i1 } %claimed, 1
  %self = ptrtoint i64* %link to i64
  br i1 %is_ours, label %attempt, label %done
attempt:
  %first = load atomic i64, i64* %head monotonic, align 8
  store atomic i64 %first, i64* %link monotonic, align 8
  %outcome = cmpxchg i64* %head, i64 %first, i64 %self release monotonic
  %pushed = extractvalue { i64, i1 } %outcome, 1
  br i1 %pushed, label %done, label %attempt
done:
  ret i8 1
}

define i64 @pybridge_push_address() {
  %address = ptrtoint i8 (i64*, i64*, i64)* @pybridge_push_link to i64
  ret i64 %address
}
"""

const CALL_IR = """
%push = inttoptr i64 %0 to i8 (i64, i64, i64)*
%done = call i8 %push(i64 %1, i64 %2, i64 %3) readnone nounwind willreturn
ret i8 %done
"""

@noinline push_address() = Base.llvmcall((PUSH_IR, "pybridge_push_address"), UInt, Tuple{})

__init__() = (PUSH[] = push_address(); nothing)

head() = Ptr{UInt}(pointer_from_objref(HEAD))

"Queue the `link`, which holds `value`. The caller must test the result, which is true."
@inline function push(link::UInt, value::UInt)
    return Base.llvmcall(CALL_IR, Bool, NTuple{4, UInt}, PUSH[], link, UInt(head()), value)
end

# since `--compile=min` cannot interpret them
precompile(push_address, ())
precompile(push, (UInt, UInt))

is_empty() = unsafe_load(head(), :monotonic) == LAST

"Empty the queue, and give the objects that were in it, whose links are at `offset`."
function take_all(offset::Integer)
    owners, link = Any[], unsafe_swap!(head(), LAST, :acquire_release)
    while link != LAST
        push!(owners, unsafe_pointer_to_objref(Ptr{Cvoid}(link - offset)))
        link = unsafe_swap!(Ptr{UInt}(link), UInt(0), :acquire_release)
    end
    return owners
end

end
