// Part of matmul.comp: turns sums into results. They pass through shared memory, a round of tokens at a time.

// Four of a line of results, or of biases, from `row` on. Past the line's end, any do.
vec4 quad_at(Address lines, const uint line, uint row) {
    uint width = width_of(segment);
    if (WHOLE_QUADS) return Floats4(lines).at[(line * width + min(row, width - 4)) / 4];
    vec4 quad;
    UNROLLED(i, 4) quad[i] = Floats(lines).at[line * width + min(row + i, width - 1)];
    return quad;
}

vec4 biases_at(uint matrix, uint row) { return has_bias(matrix) ? quad_at(OF_SEGMENT(matrix, args.biases), expert, row) : vec4(0); }

// Finishes the sums that the subgroup has put at `base`. A thread takes four rows of a token at a time.
void finish_round(const uint base, uint first_token) {
    const uint QUADS = RESULT_ROWS / 4, PASSES = ROUND_LEFTS * MATRIX_M * QUADS / SUBGROUP;
    uint quad = gl_SubgroupInvocationID % QUADS, row = first_row + 4 * quad, width = width_of(segment);
    uint own_token = gl_SubgroupInvocationID / QUADS;
    vec2 undo = 1 / half_gains;
    vec4 biases = biases_at(segment, row), others[PASSES];
    UNROLLED(pass, PASSES) // all the loads come first, so that they wait together
        others[pass] = GATED ? biases_at(1, row) : TAIL == PI_OP_ADD ? quad_at(args.second, slots[first_token + own_token + pass * SUBGROUP / QUADS], row) : vec4(0);
    UNROLLED(pass, PASSES) {
        uint t = own_token + pass * SUBGROUP / QUADS, at = base + t * RESULT_STRIDE + quad;
        vec4 own = uintBitsToFloat(staged[at]) * undo.x, up = uintBitsToFloat(staged[GATED ? at + QUADS : at]) * undo.y, results;
        float factor = factors[first_token + t];
        UNROLLED(i, 4) results[i] = finish_sums(segment, own[i] * factor, up[i] * factor, vec2(biases[i], others[pass][i]));
        if (first_token + t >= token_count || row >= width) continue;
        Address out_row = advance(OF_SEGMENT(segment, args.results), slots[first_token + t], 4 * width);
        if (WHOLE_QUADS) OutFloats4(out_row).at[row / 4] = results;
        else UNROLLED(i, 4) if (row + i < width) OutFloats(out_row).at[row + i] = results[i];
    }
}

void stage_sums(const uint l, const uint base) {
    UNROLLED(r, RIGHTS) coopMatStore(sums[l][r], staged, base + l % ROUND_LEFTS * MATRIX_M * RESULT_STRIDE + r * MATRIX_N / 4, RESULT_STRIDE, BY_ROWS);
}
