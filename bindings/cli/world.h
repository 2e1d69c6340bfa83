/* The start and the end of MPI in the program, the same with Open MPI and with MPICH. */
#ifndef MS_CLI_WORLD_H
#define MS_CLI_WORLD_H

int cli_start_world(void);   /* gives the number of ranks */
int cli_end_world(int code); /* collective; gives the largest of the ranks' exit codes */
void cli_abort_world(int code);

#endif
