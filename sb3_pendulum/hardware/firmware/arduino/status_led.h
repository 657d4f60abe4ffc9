/* The LED is on while the drive is. Otherwise it repeats a fault's code and a pause: the board's code in short flashes,
 * or that of the board's own controller in long ones. */
#ifndef STATUS_LED_H
#define STATUS_LED_H

#include "firmware.h"

void status_led_start();

/* Call this once per sample. */
void status_led_update(const firmware_state &firmware);

#endif
