; Runs a program's phases, each a kernel whose units are shared out as tasks.
;
; Each thread has a queue, and a phase offers the same number of tasks in all of them. A thread
; empties its own first, so it meets the data that it has just made, and then helps with the others.
;
; The counters only ever grow. A thread owns a task once it has raised a queue's count of claims,
; which it may do while that is below `offered`. The phase cannot end before that task is `done`,
; so the fields that describe it hold still. A phase waits for its tasks and never for a worker, so
; a worker that the system has put to sleep between tasks holds nobody up.

; kernel, places, units, tasks in each queue, distance, cycles, and where in the arena the first
; thread's scratch memory is, and the bytes from there to the next thread's
;
; A jump has -1 tasks, and goes its distance if its kernel says so. Any other phase with a distance
; is a run of chunks. Its kernel is a table of the phases for one chunk, and it has that many %Moving
; places, which are their bases. In that table, a phase has -1 where its tasks would be, unless
; it is timed. Then it adds the ticks that it took to its distance.
%Phase = type { ptr, ptr, i64, i64, i64, i64, i64, i64 }
%Moving = type { i64, i64, i64, i64 }  ; base, offset, and the bytes from chunk to chunk and from thread to thread
%Counter = type { i64, [15 x i64] }   ; alone in its cache lines
; size, offered, the phase's first task, phase, bases, running; then done, and each queue's claims
%Team = type { i64, i64, i64, ptr, ptr, i64, [10 x i64], %Counter, [0 x %Counter] }

; threads.py adds @pause, which depends on the processor, and the system's @yield and @ticks.

; With no phases, worker `number` serves the team until it has been idle for a while. Otherwise
; this runs from the phase that `bases[number]` names, until a phase has no kernel or `cycles` are
; spent, and leaves the next phase there. It works alone if there is no team or another caller has it.
define void @ENTRY_POINT(ptr %team, ptr %bases, ptr %phases, i64 %number, i64 %cycles) nounwind {
  %is_worker = icmp eq ptr %phases, null
  br i1 %is_worker, label %worker, label %caller
worker:
  call void @serve(ptr %team, i64 %number)
  ret void
caller:
  %position = getelementptr i64, ptr %bases, i64 %number
  %first = load i64, ptr %position
  %has_team = icmp ne ptr %team, null
  br i1 %has_team, label %claim, label %alone
claim:
  %running.at = getelementptr %Team, ptr %team, i64 0, i32 5
  %attempt = cmpxchg ptr %running.at, i64 0, i64 1 acquire monotonic
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %together, label %alone
together:
  %next = call i64 @run(ptr %team, ptr %bases, ptr %phases, i64 %first, i64 %cycles)
  store i64 %next, ptr %position
  store atomic i64 0, ptr %running.at release, align 8
  ret void
alone:
  %following = call i64 @run(ptr null, ptr %bases, ptr %phases, i64 %first, i64 %cycles)
  store i64 %following, ptr %position
  ret void
}

define private i64 @run(ptr %team, ptr %bases, ptr %phases, i64 %first, i64 %cycles) nounwind {
entry:
  %has_team = icmp ne ptr %team, null
  br label %next
next:
  %number = phi i64 [%first, %entry], [%following, %alone], [%following, %together], [%following, %jump], [%target, %taken]
  %left = phi i64 [%cycles, %entry], [%rest, %alone], [%rest, %together], [%rest, %jump], [%rest, %taken]
  %following = add i64 %number, 1
  %phase = getelementptr %Phase, ptr %phases, i64 %number
  %kernel = load ptr, ptr %phase
  %has_kernel = icmp ne ptr %kernel, null
  %has_time = icmp sgt i64 %left, 0
  %more = and i1 %has_kernel, %has_time
  br i1 %more, label %choose, label %finished
choose:
  %places.at = getelementptr %Phase, ptr %phase, i64 0, i32 1
  %tasks.at = getelementptr %Phase, ptr %phase, i64 0, i32 3
  %cost.at = getelementptr %Phase, ptr %phase, i64 0, i32 5
  %places = load ptr, ptr %places.at
  %tasks = load i64, ptr %tasks.at
  %cost = load i64, ptr %cost.at
  %rest = sub i64 %left, %cost
  %is_jump = icmp slt i64 %tasks, 0
  br i1 %is_jump, label %jump, label %work
jump:
  %answer = call i64 %kernel(ptr %bases, ptr %places, i64 0, i64 1, ptr null)
  %is_taken = icmp ne i64 %answer, 0
  br i1 %is_taken, label %taken, label %next
taken:
  %distance.at = getelementptr %Phase, ptr %phase, i64 0, i32 4
  %distance = load i64, ptr %distance.at
  %target = add i64 %number, %distance
  br label %next
work:
  %any = icmp ne i64 %tasks, 0
  %shared = and i1 %any, %has_team
  br i1 %shared, label %together, label %alone
alone:
  %units.at = getelementptr %Phase, ptr %phase, i64 0, i32 2
  %units = load i64, ptr %units.at
  call void @work(ptr %phase, ptr %bases, i64 0, i64 %units, i64 0)
  br label %next
together:
  call void @share(ptr %team, ptr %phase, ptr %bases, i64 %tasks)
  br label %next
finished:
  ret i64 %number
}

define private void @share(ptr %team, ptr %phase, ptr %bases, i64 %tasks) nounwind {
entry:
  %offered.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %first.at = getelementptr %Team, ptr %team, i64 0, i32 2
  %phase.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %bases.at = getelementptr %Team, ptr %team, i64 0, i32 4
  %done.at = getelementptr %Team, ptr %team, i64 0, i32 7
  %first = load atomic i64, ptr %offered.at monotonic, align 8
  store i64 %first, ptr %first.at
  store ptr %phase, ptr %phase.at
  store ptr %bases, ptr %bases.at
  %exhausted = alloca i64
  store i64 %first, ptr %exhausted
  %offered = add i64 %first, %tasks
  %size = load i64, ptr %team
  %goal = mul i64 %offered, %size
  store atomic i64 %offered, ptr %offered.at release, align 8
  br label %work
work:
  %turn = phi i64 [0, %entry], [%next_turn, %wait]
  %next_turn = call i64 @help(ptr %team, i64 0, i64 %turn, ptr %exhausted)
  br label %wait
wait:
  %done = load atomic i64, ptr %done.at acquire, align 8
  %all = icmp eq i64 %done, %goal
  br i1 %all, label %finished, label %work
finished:
  ret void
}

define private void @serve(ptr %team, i64 %own) nounwind {
entry:
  %running.at = getelementptr %Team, ptr %team, i64 0, i32 5
  %exhausted = alloca i64
  store i64 0, ptr %exhausted
  br label %work
work:
  %turn = phi i64 [0, %entry], [%next_turn, %work]
  %next_turn = call i64 @help(ptr %team, i64 %own, i64 %turn, ptr %exhausted)
  %running = load atomic i64, ptr %running.at monotonic, align 8
  %is_running = icmp ne i64 %running, 0
  %is_patient = icmp ult i64 %next_turn, 32768
  %stays = or i1 %is_running, %is_patient
  br i1 %stays, label %work, label %finished
finished:
  ret void
}

; Do one task if there is one, and return for how many turns this thread has now been idle.
; `exhausted` is the last offer of which it found nothing left. Until the next, it reads no queue.
define private i64 @help(ptr %team, i64 %own, i64 %turn, ptr %exhausted) nounwind {
entry:
  %offered.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %offered = load atomic i64, ptr %offered.at acquire, align 8
  %size = load i64, ptr %team
  %known = load i64, ptr %exhausted
  %is_new = icmp ne i64 %offered, %known
  br i1 %is_new, label %look, label %idle
look:
  %queue = phi i64 [%own, %entry], [%next_queue, %empty]
  %claimed.at = getelementptr %Team, ptr %team, i64 0, i32 8, i64 %queue
  %claimed = load atomic i64, ptr %claimed.at monotonic, align 8
  %any = icmp ult i64 %claimed, %offered
  br i1 %any, label %claim, label %empty
empty:
  %beyond = add i64 %queue, 1
  %wraps = icmp eq i64 %beyond, %size
  %next_queue = select i1 %wraps, i64 0, i64 %beyond
  %seen_all = icmp eq i64 %next_queue, %own
  br i1 %seen_all, label %idle, label %look
claim:
  %raised = add i64 %claimed, 1
  %attempt = cmpxchg ptr %claimed.at, i64 %claimed, i64 %raised acquire monotonic
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %task, label %busy
task:
  %first.at = getelementptr %Team, ptr %team, i64 0, i32 2
  %phase.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %bases.at = getelementptr %Team, ptr %team, i64 0, i32 4
  %done.at = getelementptr %Team, ptr %team, i64 0, i32 7
  %first = load i64, ptr %first.at
  %phase = load ptr, ptr %phase.at
  %bases = load ptr, ptr %bases.at
  %in_each = sub i64 %offered, %first
  %in_earlier_queues = mul i64 %queue, %in_each
  %in_this_queue = sub i64 %claimed, %first
  %number = add i64 %in_earlier_queues, %in_this_queue
  %tasks = mul i64 %size, %in_each
  call void @perform(ptr %phase, ptr %bases, i64 %number, i64 %tasks, i64 %own)
  atomicrmw add ptr %done.at, i64 1 release
  br label %busy
busy:
  ret i64 0
idle:
  store i64 %offered, ptr %exhausted
  call void @pause()
  %next_turn = add i64 %turn, 1
  %within = and i64 %next_turn, 15
  %yields = icmp eq i64 %within, 0
  br i1 %yields, label %yield, label %waited
yield:
  call void @yield()
  br label %waited
waited:
  ret i64 %next_turn
}

define private void @perform(ptr %phase, ptr %bases, i64 %number, i64 %tasks, i64 %thread) nounwind {
  %units.at = getelementptr %Phase, ptr %phase, i64 0, i32 2
  %units = load i64, ptr %units.at
  %before = mul i64 %number, %units
  %after = add i64 %before, %units
  %begin = udiv i64 %before, %tasks
  %end = udiv i64 %after, %tasks
  call void @work(ptr %phase, ptr %bases, i64 %begin, i64 %end, i64 %thread)
  ret void
}

define private void @work(ptr %phase, ptr %bases, i64 %begin, i64 %end, i64 %thread) nounwind {
entry:
  %places.at = getelementptr %Phase, ptr %phase, i64 0, i32 1
  %count.at = getelementptr %Phase, ptr %phase, i64 0, i32 4
  %kernel = load ptr, ptr %phase
  %places = load ptr, ptr %places.at
  %count = load i64, ptr %count.at
  %any = icmp ult i64 %begin, %end
  br i1 %any, label %choose, label %finished
choose:
  %is_plain = icmp eq i64 %count, 0
  br i1 %is_plain, label %plain, label %chunks
plain:
  %scratch = call ptr @scratch(ptr %phase, ptr %bases, i64 %thread)
  tail call void %kernel(ptr %bases, ptr %places, i64 %begin, i64 %end, ptr %scratch)
  ret void
chunks:
  %moved = alloca ptr, i64 %count
  br label %move
move:
  %chunk = phi i64 [%begin, %chunks], [%chunk, %move], [%next_chunk, %steps]
  %number = phi i64 [0, %chunks], [%next_number, %move], [0, %steps]
  %base.at = getelementptr %Moving, ptr %places, i64 %number, i32 0
  %offset.at = getelementptr %Moving, ptr %places, i64 %number, i32 1
  %by_chunk.at = getelementptr %Moving, ptr %places, i64 %number, i32 2
  %by_thread.at = getelementptr %Moving, ptr %places, i64 %number, i32 3
  %base = load i64, ptr %base.at
  %offset = load i64, ptr %offset.at
  %by_chunk = load i64, ptr %by_chunk.at
  %by_thread = load i64, ptr %by_thread.at
  %start.at = getelementptr ptr, ptr %bases, i64 %base
  %start = load ptr, ptr %start.at
  %for_chunk = mul i64 %chunk, %by_chunk
  %for_thread = mul i64 %thread, %by_thread
  %for_both = add i64 %for_chunk, %for_thread
  %distance = add i64 %offset, %for_both
  %pointer = getelementptr i8, ptr %start, i64 %distance
  %pointer.at = getelementptr ptr, ptr %moved, i64 %number
  store ptr %pointer, ptr %pointer.at
  %next_number = add i64 %number, 1
  %more_places = icmp ult i64 %next_number, %count
  br i1 %more_places, label %move, label %steps
steps:
  call void @run_chunk(ptr %kernel, ptr %moved)
  %next_chunk = add i64 %chunk, 1
  %more_chunks = icmp ult i64 %next_chunk, %end
  br i1 %more_chunks, label %move, label %finished
finished:
  ret void
}

define private void @run_chunk(ptr %phases, ptr %bases) nounwind {
entry:
  br label %next
next:
  %phase = phi ptr [%phases, %entry], [%following, %choose], [%following, %plain], [%following, %timed]
  %following = getelementptr %Phase, ptr %phase, i64 1
  %kernel = load ptr, ptr %phase
  %more = icmp ne ptr %kernel, null
  br i1 %more, label %choose, label %finished
choose:
  %places.at = getelementptr %Phase, ptr %phase, i64 0, i32 1
  %units.at = getelementptr %Phase, ptr %phase, i64 0, i32 2
  %timing.at = getelementptr %Phase, ptr %phase, i64 0, i32 3
  %places = load ptr, ptr %places.at
  %units = load i64, ptr %units.at
  %timing = load i64, ptr %timing.at
  %scratch = call ptr @scratch(ptr %phase, ptr %bases, i64 0)
  %any = icmp ne i64 %units, 0
  br i1 %any, label %work, label %next
work:
  %is_plain = icmp slt i64 %timing, 0
  br i1 %is_plain, label %plain, label %timed
plain:
  call void %kernel(ptr %bases, ptr %places, i64 0, i64 %units, ptr %scratch)
  br label %next
timed:
  %before = call i64 @ticks()
  call void %kernel(ptr %bases, ptr %places, i64 0, i64 %units, ptr %scratch)
  %after = call i64 @ticks()
  %spent = sub i64 %after, %before
  %spent.at = getelementptr %Phase, ptr %phase, i64 0, i32 4
  atomicrmw add ptr %spent.at, i64 %spent monotonic
  br label %next
finished:
  ret void
}

define private ptr @scratch(ptr %phase, ptr %bases, i64 %thread) nounwind {
  %first.at = getelementptr %Phase, ptr %phase, i64 0, i32 6
  %apart.at = getelementptr %Phase, ptr %phase, i64 0, i32 7
  %first = load i64, ptr %first.at
  %apart = load i64, ptr %apart.at
  %arena = load ptr, ptr %bases
  %further = mul i64 %thread, %apart
  %offset = add i64 %first, %further
  %own = getelementptr i8, ptr %arena, i64 %offset
  ret ptr %own
}
