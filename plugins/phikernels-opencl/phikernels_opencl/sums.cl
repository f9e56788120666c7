// Sums and means that keep their precision.

// Compensated (Kahan) summation, which keeps a long float sum precise on a device that has no double.
typedef struct {
    Total total;
    // What rounding has added to the total so far. It stays 0 for integers.
    Total excess;
} Sum;

void add(Sum *sum, Total value) {
    const Total corrected = value - sum->excess, total = sum->total + corrected;
    // The test is for a finite total: compensating an infinite one would turn it into NaN.
    sum->excess = total - total == 0 ? (total - sum->total) - corrected : 0;
    sum->total = total;
}

#define IS_INTEGER ((T)0.5f == 0)

// A sum of integers may overflow where their mean does not, so each is divided before it is added.
typedef struct {
    long quotient, remainder;
} Mean;

void add_to_mean(Mean *mean, long value, long count) {
    mean->quotient += value / count;
    mean->remainder += value % count;
}

long truncated(Mean mean, long count) {
    const long quotient = mean.quotient + mean.remainder / count, remainder = mean.remainder % count;
    return quotient + (quotient < 0 && remainder > 0) - (quotient > 0 && remainder < 0);
}
