// Part of matmul.comp: adds up the sums of workgroups that each took a slice of the columns. None waits for another.

#define SUM_QUADS (sums[0][0].length() / 4)
#define EACH_SUM_QUAD(r, q) UNROLLED(r, RIGHTS) UNROLLED(q, SUM_QUADS)

uint slice_sum_at(uint slice, const uint l, uint r, const uint q) { return (((slice * LEFTS + l) * RIGHTS + r) * SUM_QUADS + q) * THREADS + thread; }

void hand_in(uint slice, const uint l) {
    EACH_SUM_QUAD(r, q) {
        vec4 quad;
        UNROLLED(e, 4) quad[e] = sums[l][r][4 * q + e], sums[l][r][4 * q + e] = 0;
        SliceSums(SLICE_SUMS).at[slice_sum_at(slice, l, r, q)] = quad;
    }
}

void add_slice(uint slice, bool counts, const uint l) {
    EACH_SUM_QUAD(r, q) {
        vec4 quad = SliceSums(SLICE_SUMS).at[slice_sum_at(slice, l, r, q)];
        UNROLLED(e, 4) sums[l][r][4 * q + e] += counts ? quad[e] : 0;
    }
}

// Returns whether this workgroup came last, and so has the total. The order of adding doesn't depend on which that is.
bool add_slices(const uint block, uint slices) {
    const uint BATCH = LEFTS < 4 ? 4 / LEFTS : 1; // slices that are on their way together
    WRITTEN_OUT(l, LEFTS, hand_in(block * slices + WORKGROUP.z, l))
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease);
    if (thread == 0)
        arrival = atomicAdd(SliceSums(SLICE_SUMS).arrivals[block], 1, gl_ScopeQueueFamily, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease);
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    if (arrival != slices - 1) return false;
    if (thread == 0) SliceSums(SLICE_SUMS).arrivals[block] = 0;
    [[dont_unroll]] for (uint first = 0; first < slices; first += BATCH) UNROLLED(b, BATCH) {
        WRITTEN_OUT(l, LEFTS, add_slice(block * slices + min(first + b, slices - 1), b == 0 || first + b < slices, l))
    }
    return true;
}
