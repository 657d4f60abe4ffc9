/* Connects the portable core to the serial port, the sensors and the drive. */
#ifndef MAIN_LOOP_H
#define MAIN_LOOP_H

void main_loop_start();

/* It waits for nothing but the I2C bus and the direction's setup time. */
void main_loop_run_pass();

#endif
