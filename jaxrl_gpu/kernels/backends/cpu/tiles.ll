; The tasks of a fused kernel. tiles.py fills in the names after dollar signs.
;
; A tile is $width rows of the batch. XLA's buffers hold one row after another, while @tile wants one
; vector per scalar, so each tile is transposed into scratch space and back.

%Layout = type { i64, i64, i64 }     ; elements per row, bytes per element, offset in the scratch

@inputs = internal constant [$num_inputs x %Layout] [$input_layouts]
@outputs = internal constant [$num_outputs x %Layout] [$output_layouts]

; Copies one tile between the scratch and each buffer of a list. A lane past the last row repeats
; that row, which pads the last tile and broadcasts a buffer that has one row.
define internal void @move(ptr %buffers, ptr %layouts, i64 %count, i64 %first, ptr %scratch, i1 %back) #0 {
entry:
  %rows = alloca <$width x ptr>
  %first.end = add i64 %first, $width
  %first.one = insertelement <$width x i64> poison, i64 %first, i32 0
  %first.all = shufflevector <$width x i64> %first.one, <$width x i64> poison, <$width x i32> zeroinitializer
  %wanted = add <$width x i64> %first.all, <$lanes>
  br label %test
test:
  %k = phi i64 [0, %entry], [%k.next, %next]
  %more = icmp ult i64 %k, %count
  br i1 %more, label %buffer, label %end
buffer:
  ; @data and @height, written out: no pass inlines them, and a small kernel would feel the calls.
  %buffer.place = getelementptr ptr, ptr %buffers, i64 %k
  %this = load ptr, ptr %buffer.place
  %data.place = getelementptr i8, ptr %this, i64 $Buffer_data
  %data = load ptr, ptr %data.place
  %dims.place = getelementptr i8, ptr %this, i64 $Buffer_dims
  %dims = load ptr, ptr %dims.place
  %height = load i64, ptr %dims
  %last = sub i64 %height, 1
  %layout.place = getelementptr %Layout, ptr %layouts, i64 %k
  %layout = load %Layout, ptr %layout.place
  %columns = extractvalue %Layout %layout, 0
  %size = extractvalue %Layout %layout, 1
  %offset = extractvalue %Layout %layout, 2
  %stride = mul i64 %columns, %size
  %vectors = getelementptr i8, ptr %scratch, i64 %offset
  switch i64 %columns, label %choose [ i64 0, label %next  i64 1, label %column ]
column:
  %whole = icmp ule i64 %first.end, %height
  br i1 %whole, label %copy, label %choose
copy:                                ; one column is already a vector
  %skip = mul i64 %first, %size
  %start = getelementptr i8, ptr %data, i64 %skip
  %source = select i1 %back, ptr %vectors, ptr %start
  %target = select i1 %back, ptr %start, ptr %vectors
  switch i64 %size, label %next [ $copy_cases ]
$copy_calls
choose:
  %last.one = insertelement <$width x i64> poison, i64 %last, i32 0
  %last.all = shufflevector <$width x i64> %last.one, <$width x i64> poison, <$width x i32> zeroinitializer
  %indices = call <$width x i64> @llvm.umin.v${width}i64(<$width x i64> %wanted, <$width x i64> %last.all)
  %stride.one = insertelement <$width x i64> poison, i64 %stride, i32 0
  %stride.all = shufflevector <$width x i64> %stride.one, <$width x i64> poison, <$width x i32> zeroinitializer
  %skips = mul <$width x i64> %indices, %stride.all
  %starts = getelementptr i8, ptr %data, <$width x i64> %skips
  store <$width x ptr> %starts, ptr %rows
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

define internal i64 @tasks(ptr %rets) {
  %height = call i64 @height(ptr %rets, i64 0)
  %padded = add i64 %height, $last_lane
  %tiles = udiv i64 %padded, $width
  ret i64 %tiles
}

define internal void @task(ptr %args, ptr %rets, i64 %index) #0 {
  %in = alloca [$input_bytes x i8], align 64
  %out = alloca [$output_bytes x i8], align 64
  %first = mul i64 %index, $width
  call void @move(ptr %args, ptr @inputs, i64 $num_inputs, i64 %first, ptr %in, i1 false)
  call void @tile(ptr %in, ptr %out)
  call void @move(ptr %rets, ptr @outputs, i64 $num_outputs, i64 %first, ptr %out, i1 true)
  ret void
}
