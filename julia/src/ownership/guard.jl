# Autograd cannot see Julia's writes, so these checks stand in for its version counters. They read
# flags that `pybridge/_objective/guard.py` sets, and either throw or do nothing, which lets LLVM
# hoist them out of loops.

mutable struct AddressRange
    start::UInt
    stop::UInt # exclusive
end

"The weights of the model whose gradient is being computed, however they were borrowed."
const FROZEN = AddressRange(0, 0)

"The address of the three flags, which lie side by side."
guard_flags(lease::Lease) = CPython.field_address(lease, :frozen)

"Before a pointer is given out, through which BLAS may as well be reading."
@inline function check_exposable(lease::Lease)
    check_live(lease)
    return lease.frozen | lease.retired ? throw_guarded(lease) : nothing
end

@inline function check_writable(lease::Lease)
    check_exposable(lease)
    overlaps = (lease.address < FROZEN.stop) &
        (FROZEN.start < lease.address + lease.nbytes % UInt)
    return overlaps ? throw_guarded(lease) : nothing
end

@noinline function throw_guarded(lease::Lease)
    lease.retired &&
        throw(ReleasedError(
            "these are the parameters of an Objective that was closed, when a second Objective " *
                "took over its model or the model was released. A write would reach no model. " *
                "Use the newer Objective; one loss function can serve several purposes.",
        ))
    throw(ReadOnlyError(
        "an Objective's parameters cannot be written, or passed by pointer, between its " *
            "forward and backward passes: the gradient would be wrong. Update them after the " *
            "call returns, and in the loss use the model's own parameters.",
    ))
end
