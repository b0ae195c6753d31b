// Cooperative matrices: halves in, float32 sums out.
//
// Vulkan doesn't say which elements of a matrix a thread holds, so in general matrices are made in shared memory. With
// QUARTETS it is known, and the trust check puts that to the test: thread t has lines t / 4 and t / 4 + 8, which are
// columns of a right matrix and rows of the others. Of each it has four elements, at t % 4 * 2 + (0, 1, 8, 9).
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define Matrix(type, rows, columns, use) coopmat<type, gl_ScopeSubgroup, rows, columns, use>
#define LeftMatrix Matrix(float16_t, MATRIX_M, MATRIX_K, gl_MatrixUseA)
#define RightMatrix Matrix(float16_t, MATRIX_K, MATRIX_N, gl_MatrixUseB)
#define SumMatrix Matrix(float, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator)
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const uint SUBGROUPS = THREADS / SUBGROUP;

// A loop of up to eight turns that is written out, for bodies so large that drivers won't unroll them. A driver inlines
// all that a body calls before it drops what is dead, so whatever isn't needed in each turn should stay outside.
#define TURN(n, i, count, body) if (n < (count)) { uint i = n; body; }
#define WRITTEN_OUT(i, count, body) \
    TURN(0, i, count, body) TURN(1, i, count, body) TURN(2, i, count, body) TURN(3, i, count, body) \
    TURN(4, i, count, body) TURN(5, i, count, body) TURN(6, i, count, body) TURN(7, i, count, body)
