# The whole public API. Every other name is private and may change.

export borrow, lend, release!, scope, @scope, keep, Objective

const QUALIFIED_API = (
    :TensorHandle,
    :StridedHandle,
    :TorchArray,
    :Object,
    :pyimport,
    :nogil,
    :sync!,
    :evaluate,
    :value_and_gradient,
    :fg!,
    :accumulate!,
    :hvp!,
    :hessian,
    :jacobian,
    :gauss_newton,
    :Operator,
    :TorchFunction,
    :TorchLayer,
    :weights,
    :load_weights!,
    :stats,
    :govern!,
    :maybe_reclaim,
    :reclaim,
    :retry_on_oom,
    :report,
    :trace!,
    :assert_no_leaks,
    :ExchangeError,
    :MemoryExhaustedError,
    :PythonError,
    :ReadOnlyError,
    :ReleasedError,
    :SetupError,
    :ThreadError,
)

VERSION >= v"1.11" && eval(Expr(:public, QUALIFIED_API...))
