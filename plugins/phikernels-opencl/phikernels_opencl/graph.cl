// One work item for each element of the result. T, Total and the pool types come from programs.py.

kernel void send_recv(long items, long width, int pool, global const int *starts, global const int *edges,
                      global const int *src_index, global const T *x, global T *out) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long row = item / width, column = item % width;
    const int first = starts[row], end = starts[row + 1];

    Total result = 0;
    for (int at = first; at < end; ++at) {
        const T message = x[src_index[edges[at]] * width + column];
        if (pool == SUM || pool == MEAN) {
            result += message;
        } else if (at == first || isnan((float)message) || (pool == MAX ? message > result : message < result)) {
            // A NaN always enters, and then loses no comparison.
            result = message;
        }
    }
    out[item] = pool == MEAN ? result / max(end - first, 1) : result;
}

kernel void send_recv_grad(long items, long width, int pool, global const int *starts, global const int *edges,
                           global const int *dst_index, global const int *dst_count, global const T *x,
                           global const T *out, global const T *out_grad, global T *x_grad) {
    const long item = get_global_id(0);
    if (item >= items) return;
    const long row = item / width, column = item % width;

    Total total = 0;
    for (int at = starts[row]; at < starts[row + 1]; ++at) {
        const int destination = dst_index[edges[at]];
        const long element = destination * width + column;
        if (pool == MEAN) {
            total += out_grad[element] / max(dst_count[destination], 1);
        } else if (pool == SUM || x[item] == out[element]) {
            total += out_grad[element];
        }
    }
    x_grad[item] = total;
}
