// One work item for each column of each sequence. T and the pool types come from programs.py, and Sum from sums.cl.

bool picks_one_row(int pool) { return pool == MAX || pool == FIRST || pool == LAST; }

T divisor(int pool, long length) { return pool == AVERAGE ? (T)length : pool == SQRT ? sqrt((T)length) : 1; }

// The first NaN, or else the first of the greatest.
long row_of_maximum(global const T *column, long width, long first, long end) {
    long best = first;
    for (long row = first + 1; row < end && !isnan(column[best * width]); ++row) {
        if (!(column[row * width] <= column[best * width])) best = row;
    }
    return best;
}

kernel void pool_sequences(long items, long width, int pool, T pad_value, global const long *offsets,
                           global const T *x, global T *out, global int *max_index) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long column = item % width, first = offsets[item / width], end = offsets[item / width + 1];

    long chosen = -1;
    if (first == end) {
        out[item] = pad_value;
    } else if (picks_one_row(pool)) {
        chosen = pool == MAX ? row_of_maximum(x + column, width, first, end) : pool == FIRST ? first : end - 1;
        out[item] = x[chosen * width + column];
    } else {
        Sum sum = {0, 0};
        for (long row = first; row < end; ++row) add(&sum, x[row * width + column]);
        out[item] = sum.total / divisor(pool, end - first);
    }
    if (max_index) max_index[item] = chosen;
}

kernel void pool_sequences_grad(long items, long width, int pool, global const long *offsets,
                                global const int *max_index, global const T *out_grad, global T *x_grad) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long column = item % width, first = offsets[item / width], end = offsets[item / width + 1];

    const long chosen = pool == MAX ? max_index[item] : pool == FIRST ? first : end - 1;
    const T share = out_grad[item] / divisor(pool, end - first);
    for (long row = first; row < end; ++row) {
        x_grad[row * width + column] = !picks_one_row(pool) || row == chosen ? share : 0;
    }
}
