# A notebook's `%%julia` cells.

"Run `code` as the REPL would, where a loop may assign to a global. A `quiet` cell gives `nothing`."
function evaluate_cell(code::String, quiet::Bool)
    value = in_main(code, "cell") do prepare, main, source...
        include_string(with_soft_scope ∘ prepare, main, source...)
    end
    return quiet ? nothing : value
end

function with_soft_scope(ex)
    Meta.isexpr(ex, :toplevel) && return Expr(:toplevel, map(with_soft_scope, ex.args)...)
    opens_scope = Meta.isexpr(ex, (:for, :while, :try, :let, :if, :block, :macrocall, :(=)))
    return opens_scope ? Expr(:block, Expr(:softscope, true), ex) : ex
end

"Bind `name` in `Main`, and return a function that tells whether it has been bound anew since."
function set_variable(name::String, @nospecialize(value))
    Core.eval(Main, :($(Symbol(name)) = $(QuoteNode(keep(value)))))
    return () -> get_variable(name) !== value
end

"As a function for Python to call, so that a tensor arrives as a handle."
variable_setter(name::String) = Base.Fix1(set_variable, name)

get_variable(name::String) = Core.eval(Main, Symbol(name))
