/* The interrupts and timers. board_avr.cpp has them for a Mega or an Uno, and board_portable.cpp for other boards. */
#ifndef BOARD_H
#define BOARD_H

#include "wiring_table.h"

/* The tests define this as 0, to run the portable path on a Mega. */
#ifndef BOARD_HAS_AVR_TIMERS
#if defined(__AVR_ATmega2560__) || defined(__AVR_ATmega1280__) || defined(__AVR_ATmega328P__)
#define BOARD_HAS_AVR_TIMERS 1
#else
#define BOARD_HAS_AVR_TIMERS 0
#endif
#endif

/* Call this after the pins' modes are set. It starts with no steps and a duty cycle of 0. */
void board_start();

/* The count of a quadrature encoder or of the steps, by its index in ENCODERS. It wraps. */
uint16_t board_read_counter(uint8_t index);

/* The rate is not negative. It takes effect at once, and steps that the board cannot make in time are dropped. */
void board_set_step_rate(float steps_per_second);

/* Changes the sign with which steps are counted, which is + at first. Call it while the step rate is 0. */
void board_reverse_steps();

/* The duty cycle is from 0 to 1. */
void board_set_duty_cycle(float duty_cycle);

/* Call this in each pass of the main loop. It returns true if the previous call was so long ago that the drive was
 * switched off meanwhile. */
bool board_poll();

#endif
