/* The drive's pins. */
#ifndef DRIVE_H
#define DRIVE_H

#include "firmware.h"

/* Makes the pins outputs, with the drive off. */
void drive_start();

void drive_apply_output(const drive_output &output);

/* An interrupt handler may call this too. */
void drive_switch_off();

#endif
