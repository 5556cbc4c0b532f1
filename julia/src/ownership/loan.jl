# A loan is Python's hold on something that Julia owns: it roots a value until the block that
# stands for it comes back on the `ReturnQueue`.

struct Loan
    value::Any
    lease::Union{Nothing, Lease} # when the memory is itself borrowed
    address::UInt
    nbytes::Union{Nothing, Int} # `nothing` for a value that is not lent as a tensor
end

const LOANS = Dict{Ptr{Cvoid}, Loan}()

function open_loan!(block::Ptr{Cvoid}, loan::Loan)
    LOANS[block] = loan
    loan.lease === nothing || (loan.lease.holds += 1)
    record!(loan, +1)
    return block
end

function close_loan!(block::Ptr{Cvoid})
    loan = pop!(LOANS, block)
    Libc.free(block)
    record!(loan, -1)
    if loan.value isa DeviceHold
        end_device_hold!(loan.value)
        free_reference(loan.value)
    end
    loan.lease === nothing || drop_hold!(loan.lease)
    return nothing
end

"Root `value` for Python, and return the integer by which Python knows it."
function lend_value(@nospecialize(value))
    return Int(open_loan!(ReturnQueue.new_block(), Loan(value, nothing, 0, nothing)))
end

lent_value(token::Int) = LOANS[Ptr{Cvoid}(token)].value
