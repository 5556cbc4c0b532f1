# Julia's threads meet for a collection by touching a protected page, so Julia needs SIGSEGV. This
# handler takes what may be Julia's: a touch of a protected page on one of its threads, or any fault
# beneath a Julia frame. For the rest it puts back the process's own action, which then meets the same
# fault. Its table is Julia's handler, `jl_get_pgcstack`, `sigaction`, `raise`, and that action.
const FAULT_IR = """
@pybridge_fault_table = internal global [36 x i64] zeroinitializer

define internal i64 @pybridge_fault_entry(i64 %index) {
  %place = getelementptr [36 x i64], [36 x i64]* @pybridge_fault_table, i64 0, i64 %index
  %entry = load volatile i64, i64* %place
  ret i64 %entry
}

define internal void @pybridge_fault(i32 %signal, i32* %info, i8* %context) {
  %code_place = getelementptr i32, i32* %info, i64 2
  %code = load i32, i32* %code_place
  %getter = call i64 @pybridge_fault_entry(i64 1)
  %get_frames = inttoptr i64 %getter to i64* ()*
  %frames = call i64* %get_frames()
  %unknown = icmp eq i64* %frames, null
  br i1 %unknown, label %other, label %known
known:
  %frame = load i64, i64* %frames
  %beneath = icmp ne i64 %frame, 0
  %protected = icmp eq i32 %code, 2
  %is_julias = or i1 %beneath, %protected
  br i1 %is_julias, label %julia, label %other
julia:
  %julias = call i64 @pybridge_fault_entry(i64 0)
  %handle = inttoptr i64 %julias to void (i32, i32*, i8*)*
  call void %handle(i32 %signal, i32* %info, i8* %context)
  ret void
other:
  %action = getelementptr [36 x i64], [36 x i64]* @pybridge_fault_table, i64 0, i64 4
  %setter = call i64 @pybridge_fault_entry(i64 2)
  %set_action = inttoptr i64 %setter to i32 (i32, i64*, i8*)*
  %set = call i32 %set_action(i32 %signal, i64* %action, i8* null)
  %raiser = call i64 @pybridge_fault_entry(i64 3)
  %raise = inttoptr i64 %raiser to i32 (i32)*
  %raised = call i32 %raise(i32 %signal)
  ret void
}

define i64 @pybridge_fault_address(i64 %of_table) {
  %handler = ptrtoint void (i32, i32*, i8*)* @pybridge_fault to i64
  %table = ptrtoint [36 x i64]* @pybridge_fault_table to i64
  %is_handler = icmp eq i64 %of_table, 0
  %address = select i1 %is_handler, i64 %handler, i64 %table
  ret i64 %address
}
"""

"The address of that handler, or with 1, of its table, which `pybridge/_hosts/process.py` fills."
@noinline function fault_address(of_table::Int)
    return Base.llvmcall((FAULT_IR, "pybridge_fault_address"), Int, Tuple{Int}, of_table)
end
