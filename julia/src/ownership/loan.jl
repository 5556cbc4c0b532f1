# A loan is Python's hold on something that Julia owns: it roots a value until the block that
# stands for it comes back on the `ReturnQueue`.

mutable struct Loan
    const value::Any
    const lease::Union{Nothing, Lease} # when the memory is itself borrowed
    const address::UInt
    const nbytes::Union{Nothing, Int} # `nothing` for a value that is not lent as a tensor
    before::Union{Nothing, Loan}
    after::Union{Nothing, Loan}

    function Loan(@nospecialize(value), lease, address = 0, nbytes = nothing)
        return new(value, lease, address, nbytes, nothing, nothing)
    end
end

"Roots the loans, which their blocks know only by address."
const LOANS = Chain{Loan, :before, :after}()

"A block of `nbytes` that stands for `loan`. What follows its first two words is the caller's."
function open_loan!(loan::Loan, nbytes::Int = 0)
    block = ReturnQueue.new_block(loan, nbytes)
    push!(LOANS, loan)
    loan.lease === nothing || (loan.lease.holds += 1)
    record!(loan, +1)
    return block
end

loan_of(block::Ptr{Cvoid}) = ReturnQueue.owner(block)::Loan

function close_loan!(block::Ptr{Cvoid})
    loan = loan_of(block)
    delete!(LOANS, loan)
    ReturnQueue.free(block)
    record!(loan, -1)
    if loan.value isa DeviceHold
        end_device_hold!(loan.value)
        free_reference(loan.value)
    end
    loan.lease === nothing || drop_hold!(loan.lease)
    return nothing
end

"Root `value` for Python, and return the integer by which Python knows it."
lend_value(@nospecialize(value)) = Int(open_loan!(Loan(value, nothing)))

lent_value(token::Int) = loan_of(Ptr{Cvoid}(token)).value
