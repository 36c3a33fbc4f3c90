; The XLA FFI handler around @tile. handler.py fills in each name that starts with a dollar sign.
;
; A tile is $width rows of the batch. XLA's buffers hold one row after another, while @tile wants one
; vector per scalar, so each tile is transposed into scratch memory and back.

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()

%Layout = type { i64, i64, i64 }     ; elements per row, bytes per element, offset in the scratch
%Job = type { i64, i64, i64, i64, ptr }     ; next tile, tiles done, owners, tiles, call frame

@inputs = internal constant [$num_inputs x %Layout] [$input_layouts]
@outputs = internal constant [$num_outputs x %Layout] [$output_layouts]

define internal ptr @pointer_at(ptr %base, i64 %offset) {
  %place = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %place
  ret ptr %value
}

; Copies one tile between the scratch and each buffer of a list. A lane past the last row repeats
; that row, which pads the last tile and broadcasts a buffer that has one row.
define internal void @move(ptr %buffers, ptr %layouts, i64 %count, i64 %first, ptr %scratch, i1 %back) #0 {
entry:
  %rows = alloca <$width x ptr>
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %next]
  %more = icmp ult i64 %k, %count
  br i1 %more, label %buffer, label %end
buffer:
  %buffer.place = getelementptr ptr, ptr %buffers, i64 %k
  %struct = load ptr, ptr %buffer.place
  %data = call ptr @pointer_at(ptr %struct, i64 $Buffer_data)
  %dims = call ptr @pointer_at(ptr %struct, i64 $Buffer_dims)
  %height = load i64, ptr %dims
  %last = sub i64 %height, 1
  %layout.place = getelementptr %Layout, ptr %layouts, i64 %k
  %layout = load %Layout, ptr %layout.place
  %columns = extractvalue %Layout %layout, 0
  %size = extractvalue %Layout %layout, 1
  %offset = extractvalue %Layout %layout, 2
  %stride = mul i64 %columns, %size
  %vectors = getelementptr i8, ptr %scratch, i64 %offset
  br label %row
row:
  %lane = phi i64 [0, %buffer], [%lane.next, %row]
  %wanted = add i64 %first, %lane
  %index = call i64 @llvm.umin.i64(i64 %wanted, i64 %last)
  %skip = mul i64 %index, %stride
  %start = getelementptr i8, ptr %data, i64 %skip
  %row.place = getelementptr ptr, ptr %rows, i64 %lane
  store ptr %start, ptr %row.place
  %lane.next = add i64 %lane, 1
  %lanes.left = icmp ult i64 %lane.next, $width
  br i1 %lanes.left, label %row, label %choose
choose:
  %words = icmp eq i64 %size, 4
  %wide = icmp ugt i64 %columns, 3
  %shuffle = and i1 %words, %wide
  br i1 %shuffle, label %blocks, label %elements
blocks:
  call void @move.blocks(ptr %rows, i64 %columns, ptr %vectors, i1 %back)
  br label %next
elements:
  switch i64 %size, label %next [ $element_cases ]
$element_calls
next:
  %k.next = add i64 %k, 1
  br label %test
end:
  ret void
}

; Takes tiles until none is left.
define internal void @work(ptr %job) #0 {
entry:
  %in = alloca [$input_bytes x i8], align 64
  %out = alloca [$output_bytes x i8], align 64
  %done = getelementptr %Job, ptr %job, i64 0, i32 1
  %tiles.place = getelementptr %Job, ptr %job, i64 0, i32 3
  %tiles = load i64, ptr %tiles.place
  br label %take
take:
  %tile = atomicrmw add ptr %job, i64 1 monotonic
  %got = icmp ult i64 %tile, %tiles
  br i1 %got, label %run, label %end
run:
  ; The frame is alive for as long as a tile is unfinished, so it is read only here.
  %frame.place = getelementptr %Job, ptr %job, i64 0, i32 4
  %frame = load ptr, ptr %frame.place
  %args = call ptr @pointer_at(ptr %frame, i64 $CallFrame_args_args)
  %rets = call ptr @pointer_at(ptr %frame, i64 $CallFrame_rets_rets)
  %first = mul i64 %tile, $width
  call void @move(ptr %args, ptr @inputs, i64 $num_inputs, i64 %first, ptr %in, i1 false)
  call void @tile(ptr %in, ptr %out)
  call void @move(ptr %rets, ptr @outputs, i64 $num_outputs, i64 %first, ptr %out, i1 true)
  %before = atomicrmw add ptr %done, i64 1 release
  br label %take
end:
  ret void
}

define internal void @release(ptr %job) {
  %place = getelementptr %Job, ptr %job, i64 0, i32 2
  %owners = atomicrmw sub ptr %place, i64 1 acq_rel
  %last = icmp eq i64 %owners, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}

define internal void @help(ptr %job) {
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

; Calls a function of XLA's API whose arguments are (size, extension, a, b, c). False if it failed.
define internal i1 @ask(ptr %frame, i64 %function, i64 %size, ptr %a, ptr %b, ptr %c) {
  %args = alloca { i64, ptr, ptr, ptr, ptr }
  %with.size = insertvalue { i64, ptr, ptr, ptr, ptr } zeroinitializer, i64 %size, 0
  %with.a = insertvalue { i64, ptr, ptr, ptr, ptr } %with.size, ptr %a, 2
  %with.b = insertvalue { i64, ptr, ptr, ptr, ptr } %with.a, ptr %b, 3
  %with.c = insertvalue { i64, ptr, ptr, ptr, ptr } %with.b, ptr %c, 4
  store { i64, ptr, ptr, ptr, ptr } %with.c, ptr %args
  %api = call ptr @pointer_at(ptr %frame, i64 $CallFrame_api)
  %callee = call ptr @pointer_at(ptr %api, i64 %function)
  %error = call ptr %callee(ptr %args)
  %ok = icmp eq ptr %error, null
  %destroying = icmp eq i64 %function, $Api_XLA_FFI_Error_Destroy     ; which returns nothing
  %finished = or i1 %ok, %destroying
  br i1 %finished, label %end, label %failed
failed:
  %ignored = call i1 @ask(ptr %frame, i64 $Api_XLA_FFI_Error_Destroy, i64 24, ptr %error, ptr null, ptr null)
  br label %end
end:
  ret i1 %ok
}

; The caller works too, and waits only for tiles that a running thread has taken. A busy thread
; pool therefore cannot deadlock it, and a helper that starts late finds nothing to do.
define ptr @handler(ptr %frame) {
entry:
  %threads.place = alloca i64
  %own = alloca %Job
  %extension = call ptr @pointer_at(ptr %frame, i64 $CallFrame_extension_start)
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %execute
inspect:
  %kind.place = getelementptr i8, ptr %extension, i64 $Metadata_Extension_type
  %kind = load i32, ptr %kind.place
  %asks = icmp eq i32 %kind, $Extension_Metadata
  br i1 %asks, label %describe, label %execute
describe:
  %metadata = call ptr @pointer_at(ptr %extension, i64 $Metadata_Extension_metadata)
  %version = getelementptr i8, ptr %metadata, i64 $Metadata_api_version_major_version
  store <2 x i32> <i32 $major, i32 $minor>, ptr %version, align 4
  ret ptr null
execute:
  %rets = call ptr @pointer_at(ptr %frame, i64 $CallFrame_rets_rets)
  %result = load ptr, ptr %rets
  %dims = call ptr @pointer_at(ptr %result, i64 $Buffer_dims)
  %height = load i64, ptr %dims
  %padded = add i64 %height, $last_lane
  %tiles = udiv i64 %padded, $width
  %with.tiles = insertvalue %Job { i64 0, i64 0, i64 1, i64 0, ptr null }, i64 %tiles, 3
  %fresh = insertvalue %Job %with.tiles, ptr %frame, 4
  %shares = udiv i64 %tiles, $tiles_per_thread
  %worth = icmp ugt i64 %shares, 1
  br i1 %worth, label %allocate, label %alone
allocate:
  %job = call ptr @malloc(i64 40)
  %allocated = icmp ne ptr %job, null
  br i1 %allocated, label %share, label %alone
alone:
  store %Job %fresh, ptr %own
  call void @work(ptr %own)
  ret ptr null
share:
  store %Job %fresh, ptr %job
  %context = call ptr @pointer_at(ptr %frame, i64 $CallFrame_ctx)
  store i64 1, ptr %threads.place
  %counted = call i1 @ask(ptr %frame, i64 $Api_XLA_FFI_ThreadPool_NumThreads, i64 32, ptr %context, ptr %threads.place, ptr null)
  %available = load i64, ptr %threads.place
  %threads = call i64 @llvm.umin.i64(i64 %available, i64 %shares)
  %owners = getelementptr %Job, ptr %job, i64 0, i32 2
  br label %recruit
recruit:
  %started = phi i64 [1, %share], [%started.next, %schedule]
  %short = icmp ult i64 %started, %threads
  br i1 %short, label %schedule, label %join
schedule:
  %before = atomicrmw add ptr %owners, i64 1 monotonic
  %scheduled = call i1 @ask(ptr %frame, i64 $Api_XLA_FFI_ThreadPool_Schedule, i64 40, ptr %context, ptr @help, ptr %job)
  %started.next = add i64 %started, 1
  br i1 %scheduled, label %recruit, label %refused
refused:
  call void @release(ptr %job)
  br label %join
join:
  call void @work(ptr %job)
  %done.place = getelementptr %Job, ptr %job, i64 0, i32 1
  br label %wait
wait:
  %done = load atomic i64, ptr %done.place acquire, align 8
  %finished = icmp eq i64 %done, %tiles
  br i1 %finished, label %end, label %yield
yield:
  %yielded = call i32 @sched_yield()
  br label %wait
end:
  call void @release(ptr %job)
  ret ptr null
}

attributes #0 = { noinline nounwind "min-legal-vector-width"="$bits" "prefer-vector-width"="$bits" "probe-stack"="inline-asm" }
