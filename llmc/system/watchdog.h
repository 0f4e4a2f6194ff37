// A thread that ends the job when this rank has waited too long for its peers. Neither MPI nor
// NCCL ever gives up by itself, and a job that hangs holds its GPUs until somebody notices.
#pragma once

// Negative seconds are for ever, and 0 is ten minutes plus the allowance. It calls `poll`, if there
// is one, a few times a second.
void watchdog_start(double seconds, void (*poll)(void));
void watchdog_stop(void);
void watchdog_allow(double seconds);  // that a peer may be busy with its own work for

// This rank now awaits `change` more transfers, or fewer. Any call is a sign of life, even with 0.
void watchdog_expect(int change);
