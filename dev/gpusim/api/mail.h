// Letters between the processes of a run, and the detection of those that will never come.
//
// A letter is a file in the run's folder, named for its channel and its number in that channel.
#pragma once

#include "../sim.h"

typedef struct {
    char name[96];
} Address;

Address mail_address(uint64_t communicator, char channel, int from, int to, uint64_t number);
void mail_send(Address address, const void* header, size_t header_bytes, const void* body,
               size_t body_bytes);
bool mail_has_come(Address address);
char* mail_take(Address address);  // header and body, for the caller to free

// This process cannot go on with `call` until `sender` (-1 if unknown) sends that letter. It is a
// fault if the sender waits in turn for this process, has exited, or stays idle for too long.
void mail_wait(Address address, int sender, const char* call);
void mail_stop_waiting(void);
