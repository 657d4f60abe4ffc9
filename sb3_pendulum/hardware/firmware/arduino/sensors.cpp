#include "sensors.h"

#include <Wire.h>

#include "board.h"
#include "firmware.h"

constexpr uint8_t AS5600_ADDRESS = 0x36;
constexpr uint8_t AS5600_FILTER_REGISTER = 0x07;
/* The sensor then settles in 0.3 ms, and not in 2.2 ms. The setting is lost at power-off. */
constexpr uint8_t AS5600_FASTEST_FILTER = 0x03;
constexpr uint8_t AS5600_RAW_ANGLE_REGISTER = 0x0C;
constexpr uint16_t AS5600_TURN_COUNTS = 4096;
constexpr uint32_t I2C_CLOCK_HZ = 400000;
constexpr uint32_t I2C_TIMEOUT_MICROSECONDS = 1000;

static void start_input_pin(int pin) {
    if (pin != NO_PIN) pinMode(pin, INPUT_PULLUP);
}

static void start_as5600() {
    Wire.begin();
    Wire.setClock(I2C_CLOCK_HZ);
    /* Without a timeout, a stuck bus hangs the AVR core's Wire for ever. */
#if defined(ARDUINO_ARCH_AVR) || defined(WIRE_HAS_TIMEOUT)
    Wire.setWireTimeout(I2C_TIMEOUT_MICROSECONDS, true);
#endif
    Wire.beginTransmission(AS5600_ADDRESS);
    Wire.write(AS5600_FILTER_REGISTER);
    Wire.write(AS5600_FASTEST_FILTER);
    Wire.endTransmission();
}

/* Moves `count` by less than half a turn to the sensor's angle. Returns false if the sensor does not answer. */
static bool read_as5600(int32_t &count) {
    Wire.beginTransmission(AS5600_ADDRESS);
    Wire.write(AS5600_RAW_ANGLE_REGISTER);
    if (Wire.endTransmission() != 0 || Wire.requestFrom(AS5600_ADDRESS, (uint8_t)2) != 2) return false;
    uint16_t angle = (uint16_t)Wire.read() << 8;
    angle |= Wire.read();
    int16_t change = (uint16_t)(angle - count) % AS5600_TURN_COUNTS;
    count += change < (int16_t)(AS5600_TURN_COUNTS / 2) ? change : change - (int16_t)AS5600_TURN_COUNTS;
    return true;
}

void sensors_start() {
    for (const encoder_wiring &encoder : ENCODERS) {
        start_input_pin(encoder.pin_a);
        start_input_pin(encoder.pin_b);
    }
    start_input_pin(END_SWITCH_PIN);
    start_input_pin(START_BUTTON_PIN);
    if (AS5600_MASK) start_as5600();
}

uint8_t sensors_read_inputs(int32_t *counts) {
    static uint16_t previous_counters[ENCODER_COUNT];
    static bool has_previous_counters;
    uint8_t flags = 0;
    for (uint8_t index = 0; index < ENCODER_COUNT; index++) {
        if (AS5600_MASK >> index & 1) continue;
        uint16_t counter = board_read_counter(index);
        int16_t change = has_previous_counters ? counter - previous_counters[index] : 0;
        counts[index] = (uint32_t)counts[index] + change;
        previous_counters[index] = counter;
    }
    has_previous_counters = true;
    /* The slow bus comes last, so that the counters are read at the sample's time. */
    if (AS5600_MASK && !read_as5600(counts[__builtin_ctz(AS5600_MASK)])) flags |= INPUT_SENSOR_FAILED;
    if (END_SWITCH_PIN != NO_PIN && digitalRead(END_SWITCH_PIN) == HIGH) flags |= INPUT_SWITCH_OPEN;
    if (START_BUTTON_PIN != NO_PIN && digitalRead(START_BUTTON_PIN) == LOW) flags |= INPUT_BUTTON_PRESSED;
    return flags;
}
