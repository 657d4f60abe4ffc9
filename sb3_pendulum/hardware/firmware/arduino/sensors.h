/* The encoders, the end switches and the start button. */
#ifndef SENSORS_H
#define SENSORS_H

#include <stdint.h>

void sensors_start();

/* Updates `counts`, which has one element for each encoder and is 0 at first. Returns the INPUT_ bits. */
uint8_t sensors_read_inputs(int32_t *counts);

#endif
