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
