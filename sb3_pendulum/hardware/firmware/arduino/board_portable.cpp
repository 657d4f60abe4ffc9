/* Any other board. The Arduino API has no timer, so the main loop makes the steps, at most one in each pass.
 * If that loop hangs, the steps end, but PWM keeps its duty cycle. */
#include "board.h"

#if !BOARD_HAS_AVR_TIMERS

#include "quadrature.h"

/* The steps that may be overdue. Any more are dropped. */
constexpr float MAX_STEP_PHASE = 2;
/* The default range of analogWrite. */
constexpr float PWM_TOP = 255;

static edge_counter counters[ENCODER_COUNT];
static float step_rate;
static float step_phase;
static int8_t step_direction = 1;
static uint32_t poll_time;

template <uint8_t index> static void handle_edge() {
    decode_quadrature(counters[index], digitalRead(ENCODERS[index].pin_a), digitalRead(ENCODERS[index].pin_b));
}

template <uint8_t index = 0> static void start_encoders() {
    if (ENCODERS[index].kind == encoder_kind::quadrature) {
        handle_edge<index>();
        attachInterrupt(digitalPinToInterrupt(ENCODERS[index].pin_a), handle_edge<index>, CHANGE);
        attachInterrupt(digitalPinToInterrupt(ENCODERS[index].pin_b), handle_edge<index>, CHANGE);
    }
    start_encoders<index + 1>();
}

template <> void start_encoders<ENCODER_COUNT>() {}

static void set_pwm_frequency() {
#if defined(TEENSYDUINO)
    analogWriteFrequency(DRIVE_PIN, PWM_FREQUENCY_HZ);
#elif defined(ARDUINO_ARCH_STM32)
    analogWriteFrequency(PWM_FREQUENCY_HZ);
#endif
}

void board_start() {
    start_encoders();
    if (!IS_STEPPER) set_pwm_frequency();
}

uint16_t board_read_counter(uint8_t index) {
    noInterrupts();
    uint16_t count = counters[index].count;
    interrupts();
    return count;
}

void board_set_step_rate(float steps_per_second) { step_rate = steps_per_second; }

void board_reverse_steps() {
    step_direction = -step_direction;
    step_phase = 1 - step_phase;
}

void board_set_duty_cycle(float duty_cycle) {
    /* On some cores, each analogWrite restarts the timer. */
    static int written_value;
    int value = lroundf(duty_cycle * PWM_TOP);
    if (value != written_value) analogWrite(DRIVE_PIN, value);
    written_value = value;
}

bool board_poll() {
    if (!IS_STEPPER) return false;
    uint32_t now = micros();
    step_phase = fminf(step_phase + step_rate * 1e-6f * (now - poll_time), MAX_STEP_PHASE);
    poll_time = now;
    if (step_phase >= 1 && step_rate > 0) {
        step_phase -= 1;
        if (STEP_COUNT_MASK) counters[0].count = counters[0].count + step_direction;
        digitalWrite(DRIVE_PIN, HIGH);
        delayMicroseconds(STEP_PULSE_MICROSECONDS);
        digitalWrite(DRIVE_PIN, LOW);
        delayMicroseconds(STEP_PULSE_MICROSECONDS);
    }
    return false;
}

#endif
