// What recurrent ops share. The workgroup's y is a sequence's run of rows, and its state counts as zero at position 0.
DECLARE_ARGUMENTS(RecurrentArguments)
layout(buffer_reference, buffer_reference_align = 4) buffer State { float at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer State4 { vec4 at[]; };

uvec2 own_run() { return Words2(args.runs).at[WORKGROUP.y]; }

bool starts_afresh() { return Words4(args.rows).at[own_run().x].y == 0; }

Address find_state() { return advance(find_page(args.rows, args.pages, own_run().x, 0, PI_PAGE_STATE), args.layer_offset, 1); }
