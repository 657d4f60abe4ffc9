/* The settings of wiring.h as constants, and a compile error for each wiring that cannot work. */
#ifndef WIRING_TABLE_H
#define WIRING_TABLE_H

#include <Arduino.h>

#include "protocol.h"

#define NO_PIN (-1)
#define STEP_DIRECTION 1
#define PWM_DIRECTION 2

enum class encoder_kind : uint8_t { quadrature, as5600, step_count };

struct encoder_wiring {
    encoder_kind kind;
    int16_t pin_a;
    int16_t pin_b;
};

#define QUADRATURE(a, b) {encoder_kind::quadrature, a, b}
#define AS5600 {encoder_kind::as5600, NO_PIN, NO_PIN}
#define STEP_COUNT {encoder_kind::step_count, NO_PIN, NO_PIN}

#include "wiring.h"

/* The base has index 0, and link i has index i. */
constexpr encoder_wiring ENCODERS[] = {BASE_ENCODER, LINK_ENCODERS};
constexpr uint8_t ENCODER_COUNT = sizeof ENCODERS / sizeof *ENCODERS;
constexpr bool IS_STEPPER = DRIVE_SIGNALS == STEP_DIRECTION;

/* Bit i is set if encoder i is of this kind. */
constexpr uint16_t get_encoder_mask(encoder_kind kind, uint8_t index = 0) {
    return index == ENCODER_COUNT ? 0 : (ENCODERS[index].kind == kind) << index | get_encoder_mask(kind, index + 1);
}

constexpr uint16_t AS5600_MASK = get_encoder_mask(encoder_kind::as5600);
constexpr uint16_t STEP_COUNT_MASK = get_encoder_mask(encoder_kind::step_count);

constexpr uint8_t count_encoder_uses(int pin, uint8_t index = 0) {
    return index == ENCODER_COUNT
               ? 0
               : (ENCODERS[index].pin_a == pin) + (ENCODERS[index].pin_b == pin) + count_encoder_uses(pin, index + 1);
}

constexpr uint8_t count_pin_uses(int pin) {
    return count_encoder_uses(pin) + (pin == DRIVE_PIN) + (pin == DIRECTION_PIN) + (pin == ENABLE_PIN) +
           (pin == END_SWITCH_PIN) + (pin == START_BUTTON_PIN) + (pin == STATUS_LED_PIN);
}

constexpr bool has_shared_pin(int pin = UINT8_MAX) {
    return pin >= 0 && (count_pin_uses(pin) > 1 || has_shared_pin(pin - 1));
}

static_assert(ENCODER_COUNT == 1 + RIG_LINK_COUNT, "wiring.h: LINK_ENCODERS needs one entry for each link of the rig");
static_assert(!(AS5600_MASK & 1), "wiring.h: BASE_ENCODER must be QUADRATURE or STEP_COUNT");
static_assert(!(AS5600_MASK & (AS5600_MASK - 1)), "wiring.h: at most one link can have an AS5600");
static_assert(STEP_COUNT_MASK <= 1, "wiring.h: each of LINK_ENCODERS must be QUADRATURE or AS5600");
static_assert(!STEP_COUNT_MASK || IS_STEPPER, "wiring.h: STEP_COUNT needs STEP_DIRECTION");
static_assert(!STEP_COUNT_MASK || STEPS_PER_COUNT == 1, "wiring.h: with STEP_COUNT, STEPS_PER_COUNT must be 1");
static_assert(STEPS_PER_COUNT > 0, "wiring.h: STEPS_PER_COUNT must be above 0");
static_assert(RIG_DRIVE != DRIVE_ACCELERATION || IS_STEPPER, "wiring.h: an acceleration drive needs STEP_DIRECTION");
static_assert(RIG_DRIVE == DRIVE_ACCELERATION || DRIVE_SIGNALS == PWM_DIRECTION,
              "wiring.h: a voltage or force drive needs PWM_DIRECTION");
static_assert(STEP_PULSE_MICROSECONDS >= 1 && STEP_PULSE_MICROSECONDS <= 20,
              "wiring.h: STEP_PULSE_MICROSECONDS must be from 1 to 20");
static_assert(DIRECTION_SETUP_MICROSECONDS >= 1 && DIRECTION_SETUP_MICROSECONDS <= 500,
              "wiring.h: DIRECTION_SETUP_MICROSECONDS must be from 1 to 500");
static_assert(PWM_FREQUENCY_HZ >= 500 && PWM_FREQUENCY_HZ <= 40000,
              "wiring.h: PWM_FREQUENCY_HZ must be from 500 to 40000");
static_assert(DRIVE_PIN >= 0 && DIRECTION_PIN >= 0, "wiring.h: DRIVE_PIN and DIRECTION_PIN cannot be NO_PIN");
static_assert(!has_shared_pin(), "wiring.h: two signals have the same pin");

/* Other cores do not give their pins' functions as constants. */
#ifdef ARDUINO_ARCH_AVR
constexpr bool is_interrupt_pin(int pin) { return digitalPinToInterrupt(pin) != NOT_AN_INTERRUPT; }

constexpr bool has_interrupt_pins(uint8_t index = 0) {
    return index == ENCODER_COUNT ||
           ((ENCODERS[index].kind != encoder_kind::quadrature ||
             (is_interrupt_pin(ENCODERS[index].pin_a) && is_interrupt_pin(ENCODERS[index].pin_b))) &&
            has_interrupt_pins(index + 1));
}

constexpr bool uses_pin_from(int pin) { return pin <= UINT8_MAX && (count_pin_uses(pin) || uses_pin_from(pin + 1)); }

static_assert(has_interrupt_pins(), "wiring.h: each QUADRATURE needs two interrupt pins. A Mega has 2, 3 and 18 to 21, "
                                    "so it reads three such encoders. An Uno has 2 and 3, so it reads one");
static_assert(!AS5600_MASK || !(count_pin_uses(SDA) || count_pin_uses(SCL)),
              "wiring.h: the AS5600 needs the pins SDA and SCL, which another signal has");
static_assert(!uses_pin_from(NUM_DIGITAL_PINS), "wiring.h: a pin does not exist on this board");
#endif

#endif
