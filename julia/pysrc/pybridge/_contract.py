"""Every name that crosses the border. `julia/src/python/contract.jl` has the same two lists."""

import pkgutil
from typing import Any

JULIA_SERVES = """
    evaluate_code evaluate_file describe nogil_for_python shares_device
    evaluate_cell variable_setter get_variable
    copy_for_python serialize_for_python deserialize_for_python
    open_scope close_scope keep_for_python release! end_borrows_of stats trace!
    climb collections holdings objective_around loss_for_python update_rule forward_for_torch
    saved_generator restore_generator
"""

# By module, each as `name` or `name=attribute`. A module is imported when Julia first asks.
PYTHON_SERVES = {
    "_errors": "JuliaError",
    "_exchange.exceptions": """Refusal describe clear_frames caller KeyboardInterrupt
        passed_through_julia""",
    "_exchange.tensors": """NONE_IS_NO_TENSOR offer capsule_of forbid_resizing torch_exchange_api
        torch_names note_write may_be_saved has_graph view_of with_graph takes_versioned
        import_capsule""",
    "_exchange.streams": "julia_waits torch_waits empty_cache",
    "_exchange.tombstone": "TOMBSTONE",
    "_exchange.values": "named_tuple_class unbox_numpy_scalar number",
    "_hosts.process": "share_process write_output exit_python lacking",
    "_hosts.project": "project_to_load",
    "_calls": "JuliaValue JuliaSymbol",
    "_governor.pressure": """check weigh maybe_reclaim checks_automatically govern=set_budget
        reclaim=reclaim_for_julia""",
    "_report.report": "report=report_for_julia",
    "_report.leaks": "LeakCheck leak_complaint=LeakCheck.complaint",
    "_release": "release",
    "_recovery": "is_out_of_memory holders",
    "_autograd.outside": "start_watch=OutsideTensors.start",
    "_autograd.tape": """Runner module_weights=Runner.weights module_buffers=Runner.buffers
        is_training=Runner.is_training load_weights=Runner.load run_forward=Runner.run
        weight_names=Runner.weight_names run_backward=Tape.backward""",
    "_objective": "Objective twin_of=Objective._for_julia front_of=Objective._around",
    "_objective.batches": "Batch",
    "_objective.engine": """differentiate=Engine.differentiate evaluate=Engine.evaluate
        sync=Engine.sync close_engine=Engine.close""",
    "_objective.curvature": "hvp",
    "_objective.operators": "Operator new_operator",
    "_objective.vectors": "before_use after_write guarded",
    "_objective.for_julia": """new_engine engine_parts engine_vectors share_lock
        new_batches metrics differentiate_flat operator_parts operator_times operator_dense""",
    "_objective.replay": "Replay replay_evaluate=Replay.evaluate replay_hvp=Replay.hvp",
    "_optimizer.staging": """staged_lists=Staging.lists fetch_staged=Staging.fetch
        write_staged=Staging.write_back store_state=Staging.store""",
    "_optimizer.resident": """outlines=Resident.outlines reserve_state=Resident.reserve
        form_units=Resident.form_units check_room=Resident.check_room
        store_resident=Resident.store reserve_compact=Resident.reserve_compact""",
    "_optimizer.work": "note_progress=Work.note_progress back_up=Work.back_up",
    "_kernels.tensors": """outline new_storage tensor_of on_host copy_into draw_into reduce_into
        multiply_into take_into put_into""",
    "_kernels.launches": "run_kernels",
    "_kernels.linalg": "compute_into",
    "_kernels.reductions": "sum_kernel reduce_kernel norm_kernels",
}

_PLACES = {
    entry.partition("=")[0]: f"pybridge.{module}:{entry.rpartition('=')[2]}"
    for module, entries in PYTHON_SERVES.items()
    for entry in entries.split()
}


def resolve(name: str) -> Any:
    return pkgutil.resolve_name(_PLACES[name])


def differences(julia_serves: str, python_serves: str) -> str:
    """What to say of the names that only one half lists, if there are any."""
    odd = {*julia_serves.split()} ^ {*JULIA_SERVES.split()} | {*python_serves.split()} ^ {*_PLACES}
    return f", which disagree on {', '.join(sorted(odd))}" if odd else ""
