# The loop that demo.py measures, with and without a scope. `done(loss)` says when to stop.

include("adam.jl")

function train_step!(adam, obj, volumes, index, done)
    scans, masks = volumes(index)
    loss = obj(scans, masks)
    step!(adam, obj.parameters, obj.gradient)
    return done(loss)
end

function train_scoped(obj, volumes, done; rate)
    adam = Adam(obj.parameters; rate)
    @scope for index in Iterators.countfrom(0)
        train_step!(adam, obj, volumes, index, done) && break
    end
    return nothing
end

function train_unscoped(obj, volumes, done; rate)
    adam = Adam(obj.parameters; rate)
    for index in Iterators.countfrom(0)
        train_step!(adam, obj, volumes, index, done) && break
    end
    return nothing
end
