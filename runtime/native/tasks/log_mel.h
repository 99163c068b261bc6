/* Whisper's front end: from 16 kHz samples to the rows of an `audio` port. */
#ifndef NPUC_LOG_MEL_H
#define NPUC_LOG_MEL_H

#include <stdbool.h>
#include <stddef.h>

enum { SAMPLES_A_FRAME = 160, FRAMES_A_ROW = 2, FRAMES_IN_A_ROW = 6, FLAGS_IN_A_ROW = 32 };

typedef struct LogMel LogMel;

/* A window is `rows` rows. The samples are not copied. They are all read once here, since the
 * loudest frame sets a floor for every other. */
LogMel *log_mel_open(const float *samples, size_t count, int bands, int rows);

/* The rows of the window that starts at this frame. They last until the next call. */
const float *log_mel_window(LogMel *mel, int first_frame);

/* Whether the last window is as steady as silence, a hum or a hiss, and so holds no speech. */
bool log_mel_is_steady(const LogMel *mel);

#endif
