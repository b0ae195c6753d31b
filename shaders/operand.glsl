// Lets the kernel that makes a value also write it as the next mat-vec's operand, which saves a dispatch and spares
// every workgroup of that mat-vec from quantizing the same input. Define OPERAND_SLOTS first.

const uint STAGED = NEXT_FORMS != 0 ? OPERAND_SLOTS : 1;
shared uint staged_magnitudes[STAGED];
shared float staged_squares[STAGED];
shared int staged_codes[STAGED];

float next_gain(NextOperand next, uint column) { return NEXT_NORM == NORM_WITH_GAINS ? Floats(next.gains).at[column] : 1; }

// Every thread of the workgroup calls this. Those that take part hold whole groups: the slot is the thread's index,
// equal to the column modulo 32, and a column past the width has the value 0.
void write_operand(NextOperand next, bool takes_part, float value, float gain, uint token, uint column, uint width) {
    if (NEXT_FORMS == 0) return;
    uint slot = gl_LocalInvocationIndex, lane = slot % PI_GROUP, first = slot - lane, groups = CEIL_DIV(width, PI_GROUP);
    Address row = advance(next.operand, token, groups * OPERAND_GROUP_BYTES);
    float gained = value * gain, scale;
    if (takes_part) {
        staged_magnitudes[slot] = magnitude_bits(gained);
        staged_squares[slot] = value * value;
        if ((NEXT_FORMS & OPERAND_FLOATS) != 0) OutFloats(row).at[groups * OPERAND_CODE_BYTES / 4 + column] = gained;
    }
    barrier();
    float squares = 0;
    if (takes_part) {
        uint largest = 0;
        UNROLLED(i, PI_GROUP) largest = max(largest, staged_magnitudes[first + i]);
        if (NEXT_NORM != 0) UNROLLED(i, PI_GROUP) squares += staged_squares[first + i];
        scale = largest < INFINITY_BITS ? uintBitsToFloat(largest) / 127 : not_a_number();
        staged_codes[slot] = scale > 1e-37 ? int(roundEven(gained / scale)) : 0;
    }
    barrier();
    if (takes_part && lane < 3) {
        uvec4 words = uvec4(0);
        ivec2 sums = ivec2(0);
        UNROLLED(i, 16) words[i / 4] |= (staged_codes[first + lane % 2 * 16 + i] & 255) << i % 4 * 8;
        UNROLLED(i, PI_GROUP) sums[i / 16] += staged_codes[first + i];
        OutWords4(row).at[column / PI_GROUP * 3 + lane] = lane < 2 ? words : floatBitsToUint(vec4(scale, sums, squares));
    }
}
