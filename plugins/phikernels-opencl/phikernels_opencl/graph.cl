// One work item for each element of the result. T and the pool types come from programs.py, and Sum from sums.cl.

kernel void send_recv(long items, long width, int pool, global const int *starts, global const int *edges,
                      global const int *src_index, global const T *x, global T *out) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long row = item / width, column = item % width;
    const int first = starts[row], end = starts[row + 1];

    Sum sum = {0, 0};
    Mean mean = {0, 0};
    T extreme = 0;
    for (int at = first; at < end; ++at) {
        const T message = x[src_index[edges[at]] * width + column];
        if (pool == MEAN && IS_INTEGER) {
            add_to_mean(&mean, message, end - first);
        } else if (pool == SUM || pool == MEAN) {
            add(&sum, message);
        } else if (at == first || isnan((float)message) || (pool == MAX ? message > extreme : message < extreme)) {
            // A NaN always enters, and then loses no comparison.
            extreme = message;
        }
    }
    if (pool == MEAN) out[item] = IS_INTEGER ? truncated(mean, max(end - first, 1)) : sum.total / max(end - first, 1);
    else out[item] = pool == SUM ? sum.total : extreme;
}

// Divides the gradient of a MIN or MAX by the number of edges that equal it.
kernel void split_ties(long items, long width, int pool, global const int *starts, global const int *edges,
                       global const int *src_index, global const T *x, global const T *out, global const T *out_grad,
                       global T *shares) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long row = item / width, column = item % width;

    int winners = 0;
    for (int at = starts[row]; at < starts[row + 1]; ++at) {
        winners += x[src_index[edges[at]] * width + column] == out[item];
    }
    shares[item] = out_grad[item] / max(winners, 1);
}

kernel void send_recv_grad(long items, long width, int pool, global const int *starts, global const int *edges,
                           global const int *dst_index, global const int *dst_count, global const T *x,
                           global const T *out, global const T *out_grad, global T *x_grad) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long row = item / width, column = item % width;

    Sum sum = {0, 0};
    for (int at = starts[row]; at < starts[row + 1]; ++at) {
        const int destination = dst_index[edges[at]];
        const long element = destination * width + column;
        if (pool == MEAN) {
            add(&sum, out_grad[element] / max(dst_count[destination], 1));
        } else if (pool == SUM || x[item] == out[element]) {
            add(&sum, out_grad[element]);
        }
    }
    x_grad[item] = sum.total;
}
