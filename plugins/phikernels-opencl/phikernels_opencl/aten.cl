// The kernels of aten.py that are not elementwise. Each takes the number of work items first.

// One work item for each element of a batch of products. Each matrix has strides for its batch, rows and columns.
kernel void multiply(long items, long rows, long columns, long inner, global float *out,
                     global const float *a, long a_start, long a_batch, long a_row, long a_column,
                     global const float *b, long b_start, long b_batch, long b_row, long b_column) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long batch = item / (rows * columns);
    a += a_start + batch * a_batch + item / columns % rows * a_row;
    b += b_start + batch * b_batch + item % columns * b_column;
    Sum sum = {0, 0};
    for (long at = 0; at < inner; ++at) add(&sum, a[at * a_column] * b[at * b_row]);
    out[item] = sum.total;
}

kernel void pick_rows(long items, long width, global const float *rows, global const long *indices, global float *out) {
    const long item = get_global_id(0);
    if (item < items) out[item] = rows[indices[item / width] * width + item % width];
}

// The others have one work item for each row.
kernel void moments(long items, long width, float eps, global const float *x, global float *mean, global float *rstd) {
    const long row = get_global_id(0);
    if (row >= items) return;
    x += row * width;
    Sum sum = {0, 0}, squares = {0, 0};
    for (long at = 0; at < width; ++at) add(&sum, x[at]);
    const float centre = mean[row] = width ? sum.total / width : 0;
    for (long at = 0; at < width; ++at) add(&squares, (x[at] - centre) * (x[at] - centre));
    rstd[row] = rsqrt(squares.total / width + eps);
}

kernel void count(long items, long width, global const long *x, global long *out) {
    if (get_global_id(0) >= items) return;
    *out = 0;
    for (long at = 0; at < width; ++at) *out += x[at];
}

// The first NaN, or else the first of the greatest.
long greatest(global const float *x, long width) {
    long best = 0;
    for (long at = 1; at < width && !isnan(x[best]); ++at) {
        if (!(x[at] <= x[best])) best = at;
    }
    return best;
}

kernel void argmax(long items, long width, global const float *x, global long *out) {
    const long row = get_global_id(0);
    if (row < items) out[row] = greatest(x + row * width, width);
}

// A row that is masked whole gives zeros.
kernel void safe_softmax(long items, long width, global const float *x, global float *out) {
    const long row = get_global_id(0);
    if (row >= items) return;
    x += row * width;
    out += row * width;
    const float peak = x[greatest(x, width)];
    Sum sum = {0, 0};
    for (long at = 0; at < width; ++at) add(&sum, out[at] = exp(x[at] - peak));
    for (long at = 0; at < width; ++at) out[at] = peak == -INFINITY ? 0 : out[at] / sum.total;
}
