# As `timing.py`. Each script's argument is the share of its full size to run.

const SCALE = parse(Float64, ARGS[1])
const ROUNDS = 41

scaled(count) = max(1, round(Int, SCALE * count))
median(values) = sort(values)[cld(length(values), 2)]

"The seconds a call, with the collection of what the calls leave behind."
function seconds_each(f::F, calls) where {F}
    return (@elapsed (foreach(_ -> f(), 1:calls); GC.gc(false))) / calls
end

function say(work, ours, peer, theirs)
    println("[", join(map(repr, (work, ours, peer, theirs)), ", "), "]")
    return flush(stdout)
end

function compare(work, calls, ours, peer, theirs; rounds = ROUNDS, timer = seconds_each)
    rounds = [map(f -> timer(f, scaled(calls)), (ours, theirs)) for _ in 0:rounds]
    return say(work, median(first.(rounds[2:end])), peer, median(last.(rounds[2:end])))
end
