/* One pass of the portable core for each sample. The host calls run_pass, and QEMU replays a file of its inputs. */
#include <stdio.h>
#include <stdlib.h>

#include "firmware.h"

/* cortex_core.py has the same layouts. */
typedef struct {
    uint32_t now;
    int32_t counts[1 + RIG_LINK_COUNT];
    uint32_t length;
    uint8_t bytes[32];
} pass_input;

typedef struct {
    float action;
    float counts_per_second;
    uint32_t ticks;
    uint32_t length;
    uint8_t bytes[TRANSMIT_BUFFER_BYTES];
} pass_output;

static firmware_state firmware;

void run_pass(const pass_input *input, pass_output *output) {
    drive_output drive;
    if (!firmware.has_sample) firmware_init(&firmware, input->now, false, 0);
    for (uint32_t i = 0; i < input->length; i++) firmware_receive_byte(&firmware, input->now, input->bytes[i]);
    firmware_process_sample(&firmware, input->now, input->counts, INPUT_BUTTON_PRESSED);
    firmware_update_output(&firmware, input->now, &drive);
    output->action = drive.action;
    output->counts_per_second = drive.counts_per_second;
    output->length = firmware_take_bytes(&firmware, output->bytes, sizeof output->bytes);
}

#ifdef __arm__
#include "platform.h"

int main(void) {
    FILE *inputs = fopen("inputs.bin", "rb");
    FILE *outputs = fopen("outputs.bin", "wb");
    pass_input input;
    start_board();
    while (fread(&input, sizeof input, 1, inputs) == 1) {
        pass_output output = {0};
        start_timer();
        run_pass(&input, &output);
        output.ticks = read_timer();
        fwrite(&output, sizeof output, 1, outputs);
    }
    fclose(outputs);
    stop_board();
}
#endif
