/* The decoder of a quadrature encoder, for interrupt handlers. */
#ifndef QUADRATURE_H
#define QUADRATURE_H

#include <stdint.h>

struct edge_counter {
    volatile uint16_t count; /* For an encoder, its two low bits are the position in the cycle of four states. */
    int8_t direction;        /* Of the latest count. */
};

static inline __attribute__((always_inline)) void decode_quadrature(edge_counter &counter, bool a, bool b) {
    uint8_t position = 0;
    if (a) position = 1;
    if (b) position ^= 3;
    uint16_t count = counter.count;
    int8_t change = (position - count) & 3;
    if (change & 1) {
        counter.direction = change = 2 - change;
    } else if (counter.direction < 0) {
        /* If both signals have changed, the handler is late. At such a speed, the direction is the previous one. */
        change = -change;
    }
    counter.count = count + change;
}

#endif
