/* The fence: sockets and signals reach only the run's own processes, unless they are known to be harmless.
 *
 * An address is the run's own if one of its processes has bound it. `bind` notes that as an empty file in the
 * *registry*, a folder that all of them share. The agent also puts a pass there for each socket over which it is about
 * to read by HTTP. A process is the run's own if it has inherited the run's number; see `is_own_process`.
 *
 * Whatever is refused, or only pretended, is appended to a log. `agent/fence.py` describes both for Python.
 */
#pragma once
#include "scratch.h"

#pragma GCC visibility push(hidden)

#define KEY_BYTES 64

/* registry.c */

void add_number(char *text, unsigned long number);
char *make_key(char *key, const char *kind, unsigned long number);
void register_key(const char *key);
bool is_registered(const char *key);
bool unregister(const char *key);
void append_to_log(const char *name, const char *record);
void hold_back(const char *kind, const char *target);

/* sockets.c */

emulator bind_socket, listen_on_socket, connect_socket, send_to, send_message, send_messages;

/* outsiders.c */

bool is_own_process(long pid);
bool mark_own_process(void);
bool writes_to_outsider(const struct place *place);
emulator send_signal, signal_process_or_group, signal_descriptor, adjust_process, adjust_priority, change_machine;

#pragma GCC visibility pop
