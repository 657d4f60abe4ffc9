#include "drive.h"

#include "board.h"

static bool is_reversed;

static void write_enable_pin(bool is_enabled) {
    if (ENABLE_PIN != NO_PIN) digitalWrite(ENABLE_PIN, is_enabled == (ENABLE_LEVEL == HIGH) ? HIGH : LOW);
}

static void set_magnitude(float magnitude) {
    if (IS_STEPPER) {
        board_set_step_rate(magnitude);
    } else {
        board_set_duty_cycle(magnitude);
    }
}

static void reverse_direction() {
    set_magnitude(0);
    is_reversed = !is_reversed;
    digitalWrite(DIRECTION_PIN, is_reversed ? LOW : HIGH);
    if (IS_STEPPER) {
        board_reverse_steps();
        delayMicroseconds(DIRECTION_SETUP_MICROSECONDS);
    }
}

void drive_start() {
    /* An AVR keeps a level that is written before the pin is an output. Other boards need it afterwards. */
    write_enable_pin(false);
    if (ENABLE_PIN != NO_PIN) pinMode(ENABLE_PIN, OUTPUT);
    write_enable_pin(false);
    pinMode(DRIVE_PIN, OUTPUT);
    digitalWrite(DRIVE_PIN, LOW);
    pinMode(DIRECTION_PIN, OUTPUT);
    digitalWrite(DIRECTION_PIN, HIGH);
}

void drive_apply_output(const drive_output &output) {
    if (!output.is_enabled) {
        drive_switch_off();
        return;
    }
    float value = IS_STEPPER ? output.counts_per_second * (float)(STEPS_PER_COUNT) : output.action;
    write_enable_pin(true);
    if (is_reversed ? value > 0 : value < 0) reverse_direction();
    set_magnitude(fabsf(value));
}

void drive_switch_off() {
    set_magnitude(0);
    write_enable_pin(false);
}
